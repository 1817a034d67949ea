# shellcheck shell=sh disable=SC2154 # etcd-control sets `home`, `keys`, `client` and `client_tls`
# The part of etcd-control that logs in to the cluster and keeps its users. Every member may change those at the same
# time, so only the result counts.

password=/etc/etcd-password
# Each line has a user's name, and its password unless it logs in with a certificate.
users=/etc/etcd-users
# This role allows nothing. It tells those users from any that an operator has added.
mark=managed-by-ancor

if [ "$client_tls" != false ]; then export ETCDCTL_CACERT="$keys/ca.pem"; fi
if [ "$client_tls" = mutual ]; then export ETCDCTL_CERT="$keys/cert.pem" ETCDCTL_KEY="$keys/key.pem"; fi

# ask_as_nobody ENDPOINTS ARGUMENT...: with no password. Under mutual TLS, that is as the member's role.
ask_as_nobody() {
    endpoints=$1
    shift
    etcdctl --endpoints "$endpoints" --dial-timeout 2s --command-timeout 3s "$@"
}

# ask_again ENDPOINTS ARGUMENT...: with the login that `log_in` has found.
ask_again() (
    [ -z "$login" ] || export ETCDCTL_USER="${login%% *}" ETCDCTL_PASSWORD="${login#* }"
    ask_as_nobody "$@"
)

# log_in ENDPOINTS: sets `login` to the first that works. The disk has those that worked last, with which the
# cluster is given new ones.
log_in() {
    while read -r login; do
        refusal=$(ask_again "$1" role list 2>&1 </dev/null) && return
        case $refusal in *'authentication failed'* | *'permission denied'* | *'user name'*) ;; *) break ;; esac
    done <<END
$(if [ "$client_tls" = mutual ]; then echo; else cat $users; fi)
root $(cat $password)
$([ ! -e "$home/password" ] || echo "root $(cat "$home/password")")
END
    echo "$refusal" >&2
    return 1
}

ask() { log_in "$1" && ask_again "$@"; }

manage() { ask_again "$client" "$@"; }

# has_role USER ROLE
has_role() { manage user get "$1" 2>/dev/null | grep -Eq "^Roles:(.* )$2( |\$)"; }

# grant USER ROLE
grant() { has_role "$1" "$2" || manage user grant-role "$1" "$2" >/dev/null; }

# add_user NAME [PASSWORD]: by default with a password that nobody knows.
add_user() {
    manage user get "$1" >/dev/null 2>&1 || printf %s "${2:-$(make_secret)}" | manage user add "$1" --interactive=false >/dev/null
}

make_secret() { od -An -N24 -tx1 /dev/urandom | tr -d ' \n'; }

add_users() {
    manage role get $mark >/dev/null 2>&1 || manage role add $mark >/dev/null || return
    while read -r name secret; do
        add_user "$name" "$secret" && grant "$name" $mark && grant "$name" root || return
    done <$users
}

remove_other_users() {
    present=$(manage user list) || return
    for name in $(echo "$present" | grep -vxF -e root -e "$(cut -d' ' -f1 $users)"); do
        roles=$(manage user get "$name" | grep ^Roles:) || return
        case "$roles " in *" $mark "*) manage user delete "$name" >/dev/null || return ;; esac
    done
}

# set_root_password: to the standard input.
set_root_password() { manage user passwd root --interactive=false >/dev/null; }

update_root() {
    if [ "$client_tls" = mutual ]; then
        # With a password, etcd would admit the certificate of any role.
        make_secret | set_root_password
    else
        # Setting it ends the user's sessions, even if it is the same.
        (login="root $(cat $password)" && manage role list >/dev/null 2>&1) || set_root_password <$password
    fi
}

require_login() {
    log_in "$client" && add_user root && grant root root && add_users && log_in "$client" || return
    if [ "$client_tls" = mutual ]; then update_root; else set_root_password <$password; fi && manage auth enable
}

# Changes nothing while the disk shows that the cluster has had these logins.
update_logins() {
    cmp -s $users "$home/users" && { [ "$client_tls" = mutual ] || cmp -s $password "$home/password"; } && return
    # Puppet may replace the files meanwhile, and the disk must not claim more than has been done.
    wanted=$(cat $users) current=$(cat $password)
    if [ "$client_tls" = mutual ]; then
        require_login && remove_other_users || return
    else
        log_in "$client" && add_users && log_in "$client" && remove_other_users && update_root || return
    fi
    (umask 077 && printf %s "$current" >"$home/password" && printf '%s\n' "$wanted" >"$home/users")
}
