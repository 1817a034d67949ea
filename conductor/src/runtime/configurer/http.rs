//! The ready check of `ready: { http: PATH }`. It uses Bash's sockets, or OpenSSL on a channel with
//! `tls`, because an instance may have no HTTP client.

use ancor_compiler::blueprint::Build;
use ancor_compiler::requirement::HttpCheck;
use ancor_compiler::target::Placement;
use ancor_sites::transport::quoted;

use super::sockets::SYSTEM_PATH;

/// The script reads the rest of the response, so that the service logs no broken connection.
const REQUEST: &str = r#"
request() { printf 'GET %s HTTP/1.1\r\nHost: %s\r\nUser-Agent: ancor\r\nConnection: close\r\n\r\n' "$2" "$ANCOR_IP:$1"; }
if [ "$3" = tls ]; then
    exec 3< <(request "$@" | openssl s_client -quiet -verify_return_error -connect "$ANCOR_IP:$1" \
        -CAfile "$ANCOR_TLS_CA" -cert "$ANCOR_TLS_CERT" -key "$ANCOR_TLS_KEY" 2>/dev/null)
else
    { exec 3<>"/dev/tcp/$ANCOR_IP/$1"; } 2>/dev/null || { echo "nothing listens on $ANCOR_IP:$1"; exit 1; }
    request "$@" >&3
fi
read -r protocol status _ <&3
timeout 1 cat <&3 >/dev/null 2>&1
case "$protocol $status" in
HTTP/*' '[23]??*) ;;
HTTP/*) echo "GET $2 has the status ${status:0:3}"; exit 1 ;;
*) echo "GET $2 got no HTTP response${3:+ over TLS}"; exit 1 ;;
esac"#;

/// Returns a command that exits 0 if the response has a status from 200 to 399.
pub(super) fn request(placement: &Placement, build: &Build, check: &HttpCheck) -> String {
    let ports =
        check.channel.as_ref().and_then(|it| placement.listening_ports().find(|port| port.0 == it));
    let (port, path) = (ports.map_or(0, |it| it.1.first()), quoted(&check.path));
    let channel = check.channel.as_ref().and_then(|it| build.exports.get(it));
    let tls = if channel.is_some_and(|it| it.tls.is_some()) { " tls" } else { "" };
    format!("{SYSTEM_PATH}exec bash -c {} ready {port} {path}{tls}", quoted(REQUEST))
}
