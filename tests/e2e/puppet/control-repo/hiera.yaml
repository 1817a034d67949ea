version: 5
defaults: { datadir: data, data_hash: yaml_data }
hierarchy:
  - name: ancor
    lookup_key: ancor::hiera
    options:
      url: https://ancor.test:18443
      token_file: /etc/puppet/ancor-token
      ca_file: /var/lib/puppet/ssl/certs/ca.pem
  - name: secrets
    lookup_key: eyaml_lookup_key
    path: secrets.eyaml
    options: { pkcs7_private_key: keys/private_key.pkcs7.pem, pkcs7_public_key: keys/public_key.pkcs7.pem }
  - name: plain data
    paths:
      - "roles/%{trusted.extensions.pp_role}.yaml"
      - "os/%{facts.os.family}.yaml"
      - common.yaml
