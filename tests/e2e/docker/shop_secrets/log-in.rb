# frozen_string_literal: true

# Logs in afresh to each MariaDB and Redis server in $ANCOR_DATA, and prints "SERVER ok" or the error for each.
# It uses TLS if $ANCOR_TLS_CA is set, and shows a certificate if $ANCOR_TLS_CERT is.
#
#   log-in.rb USER          tries once
#   log-in.rb USER repeat   creates the file `begun`, and goes on until there is a file `over`

require 'json'
require 'mysql2'
require 'openssl'
require 'redis'

USER, IS_REPEATED = ARGV
CA, CERT, KEY = ENV.values_at('ANCOR_TLS_CA', 'ANCOR_TLS_CERT', 'ANCOR_TLS_KEY')

def mariadb(login)
  tls = CERT ? { sslca: CA, sslcert: CERT, sslkey: KEY } : { sslca: CA }
  Mysql2::Client.new(username: USER, **login, **tls).close
end

def redis(login)
  own = CERT ? { cert: OpenSSL::X509::Certificate.new(File.read(CERT)), key: OpenSSL::PKey.read(File.read(KEY)) } : {}
  client = Redis.new(**login, ssl: !CA.nil?, ssl_params: { ca_file: CA, **own }, timeout: 120, reconnect_attempts: 0)
  client.ping
  client.close
end

def round
  JSON.load_file(ENV.fetch('ANCOR_DATA'))['imports'].values.reduce(:merge).each do |name, member|
    channel = member['querying'] || member['redis']
    login = { host: member['ip_address'], port: channel['port'], password: channel['secrets']['password'] }
    member['querying'] ? mariadb(login) : redis(login)
    puts "#{name} ok"
  rescue StandardError => e
    puts "#{name} #{e.message.inspect}"
  end
end

round
exit unless IS_REPEATED

File.write('begun', '')
until File.exist?('over')
  sleep 0.05
  round
end
round
File.delete('begun', 'over')
