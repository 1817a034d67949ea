# frozen_string_literal: true

# Managed by Puppet. The shop's orders, the databases that hold them, and the job that handles one.

require 'active_record'
require 'mysql2'
require 'openssl'
require 'sidekiq'
require 'yaml'

ActiveRecord::Base.legacy_connection_handling = false

# Each database is a shard to Active Record, under its instance's name.
class Record < ActiveRecord::Base
  self.abstract_class = true
end

class Order < Record
  validates :item, presence: true, length: { maximum: 200 }
end

class HandleOrder
  include Sidekiq::Worker

  def perform(id)
    Shop.writing { Order.where(id: id).update_all(state: 'handled', handled_by: Shop.instance) }
  end
end

module Shop
  # Seconds for which a write waits for a master.
  PATIENCE = 20
  # MariaDB's codes for a server that is read-only, shutting down or gone.
  UNAVAILABLE = [1290, 1053, 1927, 2002, 2003, 2006, 2013].freeze
  CA, CERT, KEY = %w[ca cert key].map { |name| "/srv/shop/tls/#{name}.pem" }

  class << self
    attr_reader :instance

    def connect
      settings = YAML.safe_load_file('/srv/shop/settings.yaml', symbolize_names: true)
      @instance = settings[:instance]
      @writer, *@replicas = settings[:databases].map { |server| server[:name].to_sym }
      @servers = [@writer, *@replicas].uniq
      Record.connects_to(shards: settings[:databases].to_h { |server| [server[:name].to_sym, { writing: database(server) }] })
      Sidekiq.redis = queue(settings[:queue])
    end

    # During a failover the master turns read-only, and a replica takes writes some seconds before
    # new settings say so. So a write tries each server in turn, and must be safe to repeat.
    def writing(&block)
      deadline = Time.now + PATIENCE
      begin
        on(server = @writer, &block)
      rescue ActiveRecord::ActiveRecordError => e
        raise unless unavailable?(e) && Time.now < deadline

        @writer = @servers[(@servers.index(server) + 1) % @servers.size]
        sleep 0.02
        retry
      end
    end

    def reading(&block)
      untried = @replicas.shuffle | [@writer]
      begin
        on(untried.shift, &block)
      rescue ActiveRecord::ActiveRecordError => e
        unavailable?(e) && untried.any? ? retry : raise
      end
    end

    # Raises unless the queue answers, and a database has the orders.
    def check
      reading { Order.exists? }
      Sidekiq.redis(&:ping)
    end

    def create_tables
      writing do
        Record.connection.create_table(:orders, if_not_exists: true) do |table|
          table.string :token, null: false, limit: 64
          table.string :item, null: false
          table.string :state, null: false, default: 'placed'
          table.string :taken_by, :written_to, :handled_by
          table.timestamps
          table.index :token, unique: true
        end
      end
    rescue ActiveRecord::ActiveRecordError => e
      raise unless e.message.include?('Access denied')

      abort <<~END
        #{e.message}
        If this change is the first to give the databases and the queue a secret, it needs two steps. Roll it back, add
        `secrets: [password]` to their exports and deploy that, and only then update the library.
      END
    end

    private

    def on(server)
      Record.connected_to(role: :writing, shard: server) do
        Record.connection_pool.with_connection { yield server.to_s }
      end
    end

    def database(server)
      { adapter: 'mysql2', database: 'shop', username: 'shop', password: password(server), encoding: 'utf8mb4',
        host: server[:host], port: server[:port], connect_timeout: 2, pool: 5, **database_tls(server[:tls]) }
    end

    def database_tls(mode)
      return {} unless mode

      options = { sslca: CA, default_file: '/srv/shop/tls.cnf' }
      mode == 'mutual' ? options.merge(sslcert: CERT, sslkey: KEY) : options
    end

    def queue(server)
      { host: server[:host], port: server[:port], password: password(server).presence, **queue_tls(server[:tls]) }.compact
    end

    def queue_tls(mode)
      return {} unless mode

      own = { cert: OpenSSL::X509::Certificate.new(File.read(CERT)), key: OpenSSL::PKey.read(File.read(KEY)) }
      { ssl: true, ssl_params: { ca_file: CA, **(mode == 'mutual' ? own : {}) } }
    end

    def password(server)
      server[:password].unpack1('m').force_encoding(Encoding::UTF_8)
    end

    def unavailable?(error)
      error.is_a?(ActiveRecord::ConnectionNotEstablished) ||
        (error.cause.is_a?(Mysql2::Error) && UNAVAILABLE.include?(error.cause.error_number))
    end
  end
end
