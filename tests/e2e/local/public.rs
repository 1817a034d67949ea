//! Tests public addresses on the `local` site.

use std::net::{TcpStream, UdpSocket};
use std::time::Duration;

use super::quick_start::deployed;
use crate::support::load::get;
use crate::support::{DEADLINE, Home, eventually, succeeded};

#[test]
fn a_public_endpoint_passes_to_a_replacement_and_refuses_no_connection_meanwhile() {
    let home = deployed();
    let (endpoint, old) = (home.endpoint(), home.instances("balancer").remove(0));
    let mut replacing = home.spawn("instance replace_all balancer");
    let mut connections = 0;
    while replacing.try_wait().unwrap().is_none() {
        TcpStream::connect(&endpoint).unwrap();
        connections += 1;
        std::thread::sleep(Duration::from_millis(2));
    }
    succeeded(replacing.wait_with_output().unwrap());
    assert!(connections > 10 && get(&old.address("http"), "/").is_err());
    assert!(home.endpoint() == endpoint && get(&endpoint, "/").is_ok());

    let relay = home.relay();
    home.program("sh").args(["-c", "kill -9 $0", &relay]).status().unwrap();
    eventually(|| get(&endpoint, "/").is_err());
    home.ok("environment commit");
    get(&endpoint, "/").unwrap();

    home.write("quickstart.yaml", &home.read("quickstart.yaml").replace("is_public: true", ""));
    home.ok("up quickstart.yaml --yes");
    assert!(get(&endpoint, "/").is_err());
}

#[test]
fn datagrams_reach_a_range_and_nothing_listens_once_it_is_removed() {
    let home = Home::new();
    home.write(
        "files/echo.py",
        "import os, socket
server = socket.socket(type=socket.SOCK_DGRAM)
server.bind((os.environ['ANCOR_IP'], int(os.environ['ANCOR_PORT_X']) + 2))
open('bound', 'w')
while True:
    server.sendto(os.environ['ANCOR_INSTANCE'].encode(), server.recvfrom(9)[1])",
    );
    home.up("roles: { a: { is_public: true, exports: { x: { type: port_range, protocol: udp, size: 3 } },
                           implementations: { it: { files: files, run: exec python3 echo.py, ready: test -e bound } } } }");
    let first = home.instances("a").remove(0).0;
    let public =
        format!("{}:{}", first["public_ip"].as_str().unwrap(), first["exports"]["x"]["to_port"]);
    let client = UdpSocket::bind("127.0.0.1:0").unwrap();
    client.connect(&public).and(client.set_read_timeout(Some(DEADLINE))).unwrap();
    for change in ["instance replace_all a", "down --yes"] {
        let mut answer = [0; 64];
        let length = client.send(b"who").and_then(|_| client.recv(&mut answer)).unwrap();
        assert_eq!(&answer[..length], home.instances("a")[0].name().as_bytes());
        assert!(UdpSocket::bind(&public).is_err());
        home.ok(change);
    }
    eventually(|| UdpSocket::bind(&public).is_ok());
}
