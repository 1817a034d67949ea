#!/bin/sh
# The hooks for soak.rs. They track instance health independently of ancor, record each harmful
# step, and kill an instance when the test's countdown ends.
set -u
members=$HOME/members

# Succeeds if the named instance is healthy, and sets `pid` and `folder`. A process that has exited
# has no working directory.
is_healthy() {
    read -r pid folder <"$members/$1" || return
    [ "$(readlink "/proc/$pid/cwd")" = "$folder" ] && [ ! -e "$folder/hung" ]
} 2>/dev/null

# healthy PREFIX: prints the healthy instances whose names begin with PREFIX.
healthy() {
    for file in "$members/$1"*; do
        ! is_healthy "${file##*/}" || echo "${file##*/}"
    done
}

# die NUMBER HOW: kills or hangs one healthy instance, which NUMBER selects.
die() {
    count=$(healthy "" | wc -l)
    [ "$count" -gt 0 ] || return 0
    victim=$(healthy "" | sed -n "$(($1 % count + 1))p")
    is_healthy "$victim"
    # The `store` role has no volume, so only a restart can repair it without a waiver.
    case $victim in store-*) how=exits ;; *) how=$2 ;; esac
    echo "$victim $how" >>"$HOME/deaths"
    case $how in
    hangs) : >"$folder/hung" && return ;;
    exits_for_good) : >"$folder/doomed" ;;
    esac
    # The agent would otherwise restart the service before any change noticed.
    rm -f "$folder/../serving"
    kill -9 "$pid"
    while is_healthy "$victim"; do sleep 0.01; done
}

# A hook calls this as its last act, so the next step begins after the death.
count_down() {
    read -r left number how <"$HOME/countdown" || return 0
    echo "$((left - 1)) $number $how" >"$HOME/countdown"
    [ "$left" -ne 0 ] || die "$number" "$how"
} 2>/dev/null

harm() { echo "$*" >>"$HOME/harm"; }

case $1 in
die) die "$2" "$3" ;;
healthy) healthy "" ;;
ready)
    [ ! -e hung ] || exit
    echo "$ANCOR_PID $(pwd -P)" >"ready-$$" && mv "ready-$$" "$members/$ANCOR_INSTANCE"
    ;;
configure)
    echo "$ANCOR_INSTANCE" >>"$HOME/touched"
    # For a running service, `reload` follows in the same step and does the countdown.
    [ -n "$ANCOR_PID" ] || count_down
    ;;
reload)
    # It is harmful to replace a balancer's list that has a healthy member with a list that has
    # none.
    if [ "$ANCOR_ROLE" = balancer ] && is_healthy "$ANCOR_INSTANCE"; then
        healthy app- >apps
        ! grep -qsFf apps listed || grep -qFf apps "$ANCOR_DATA" || harm "a list with no healthy app"
        cp "$ANCOR_DATA" listed
    fi
    count_down
    ;;
drain | terminate)
    # A member that an earlier plan drained no longer serves, so stopping it is harmless. A drained
    # cluster member still counts for the quorum.
    [ "$1" != drain ] || echo >>"drains-$ANCOR_PID"
    if [ "$ANCOR_ROLE" = node ]; then
        least=2
    elif [ -e "drains-$ANCOR_PID" ] && [ "$(wc -l <"drains-$ANCOR_PID")" -gt 1 ]; then
        least=0
    else
        least=1
    fi
    if is_healthy "$ANCOR_INSTANCE" && [ "$(healthy "$ANCOR_ROLE-" | wc -l)" -le "$least" ]; then
        harm "$1 $ANCOR_INSTANCE"
    fi
    count_down
    ;;
esac
