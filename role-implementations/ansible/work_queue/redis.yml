# The shop's queue, as role::ecommerce::work_queue::default has it.
- name: Run Redis on the `redis` export
  hosts: all
  gather_facts: false
  vars:
    passwords: "{{ exports.redis.accepted_secrets.password | default([exports.redis.secrets.password]) }}"
    tls: "{{ exports.redis.tls | default(false) }}"
  tasks:
    - name: Require a password
      ansible.builtin.fail:
        msg: "this role has no password: add `secrets: [password]` to its export `redis`"
      when: not exports.redis.secrets.password | default('')

    - name: Make a folder for its certificates
      ansible.builtin.file:
        path: /etc/redis/tls
        state: directory
        owner: redis
        group: redis
        mode: "0755"
      when: tls is truthy

    - name: Copy its certificates
      ansible.builtin.copy:
        src: "{{ ancor.tls[item] }}"
        remote_src: true
        dest: /etc/redis/tls/{{ item }}.pem
        owner: redis
        group: redis
        mode: "{{ '0600' if item == 'key' else '0644' }}"
      loop: [cert, key, ca]
      diff: false
      when: tls is truthy

    - name: Install its hooks
      ansible.builtin.copy:
        src: redis-control
        dest: /usr/local/sbin/redis-control
        owner: root
        group: root
        mode: "0755"

    - name: Configure it
      ansible.builtin.template:
        src: redis.conf.j2
        dest: /etc/redis/redis.conf
        owner: root
        group: redis
        mode: "0640"
      diff: false

    - name: Start it
      ansible.builtin.sysvinit:
        name: redis-server
        state: started
