# An etcd cluster, and a client that keeps writing to it. It runs on the `docker` site.
#
#   ancor up etcd.yaml
#   ancor role scale etcd 5             # they join one at a time
#   ancor up etcd.yaml --set release=2  # each is replaced in place, and keeps its disk
#   ancor secret rotate --all           # the writer gets a new password
#
# To encrypt the traffic, add `tls: mutual` to both exports before the first `up`.
parameters:
  release: { type: string, default: "1", pattern: "[0-9.]{1,20}" }

goals:
  store:
    name: Key-value store
    description: No acknowledged write is lost
    roles: [etcd, writer]

constraints:
  - ready(etcd) >= majority(etcd)

roles:
  etcd:
    min: 3
    max: 7
    identity: stable
    version: { param: release }
    exports:
      client: { type: single_port, protocol: tcp, number: 2379 }
      peer: { type: single_port, protocol: tcp, number: 2380 }
    imports:
      etcd: [client, peer]
    volumes:
      data: { path: /var/lib/etcd, size: 2GiB }
    implementations:
      default:
        profile: role::etcd::default
        # True because no client logs in as `root`. See `ask` in the writer's files.
        accepts_several_secrets: true

  writer:
    imports:
      etcd: client
    implementations:
      default:
        files: etcd/writer
        packages: [etcd-client]
        run: exec ./write
        # It reads its endpoints and its login for each write.
        reload: "true"
