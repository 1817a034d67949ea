# frozen_string_literal: true

require 'digest'
require 'fileutils'
require 'json'
require 'net/http'
require 'openssl'

# A Hiera 5 `lookup_key` backend that reads a node's data from `ancor serve`, once for each catalog.
#
# Values reach Puppet as they are: `%{...}` in them is not interpolated. A node that ancor does not
# know falls through to the next level. Any other answer, or none, fails the catalog of a node that
# is ancor's, because a role that took an outage for an empty list of members would drop them all.
# The backend tells those nodes from the others by a list of certnames, which it keeps in `vardir`.
Puppet::Functions.create_function(:'ancor::hiera') do
  dispatch :lookup_key do
    param 'Variant[String, Numeric]', :key
    param 'Struct[{
      url                   => Variant[String[1], Array[String[1], 1]],
      Optional[token_file]  => String[1],
      Optional[ca_file]     => String[1],
      Optional[environment] => String[1],
      Optional[prefix]      => String,
      Optional[instances]   => Boolean,
      Optional[certname]    => String,
      Optional[timeout]     => Numeric,
    }]', :options
    param 'Puppet::LookupContext', :context
  end

  def lookup_key(key, options, context)
    context.cache(:data, keys(options, context)) unless context.cache_has_key(:data)
    data = context.cached_value(:data)
    data.key?(key) ? data[key] : context.not_found
  end

  def keys(options, context)
    certname = options['certname'] || context.interpolate('%{trusted.certname}')
    fail_with('there is no certname; `puppet lookup` needs the option `certname`') if certname.empty?
    data = fetch(certname, options)
    context.explain { data ? "ancor knows #{certname}" : "ancor does not know #{certname}" }
    return {} unless data

    mark_secrets(data)
    receipt = "#{data['ancor']['instance']} at generation #{data['ancor']['generation']}"
    data.transform_keys { |key| "#{options['prefix']}#{key}" }
        .merge('ancor::node' => { 'classes' => data['classes'], 'receipt' => receipt })
  end

  def mark_secrets(data)
    data['ancor'].fetch('secret_paths', []).each do |*path, last|
      holder = path.reduce(data) { |value, step| value[step] }
      holder[last] = Puppet::Pops::Types::PSensitiveType::Sensitive.new(holder[last])
    end
  end

  # The first server that answers for ancor decides. Returns nil for a node that is not ancor's.
  def fetch(certname, options)
    path = "hiera/#{URI.encode_www_form_component(certname).gsub('+', '%20')}"
    failures = Array(options['url']).map do |url|
      status, body = get(url, path, options)
      is_known = status == 200 && body['ancor'].is_a?(Hash)
      if is_known || (status == 404 && body['missing'].is_a?(Hash) && body['missing']['kind'] == 'instance')
        update_certnames(url, certname, is_known, options)
        return is_known ? body : nil
      end

      "#{url} answered #{status}: #{body['detail'] || 'not as ancor would'}"
    rescue StandardError => e
      "#{url}: #{e.message}"
    end
    message = "cannot look up #{certname}: #{failures.join('; ')}"
    fail_with(message) if may_be_ancors?(certname, options)
    Puppet.warning("ancor: #{message}. The node was not ancor's before, so it gets no data from ancor")
    nil
  end

  # Every instance that ancor creates has the fact `ancor`, even one that is newer than the list.
  def may_be_ancors?(certname, options)
    certnames = kept_certnames(options)
    certnames.nil? || certnames.include?("\n#{certname}\n") || closure_scope['facts'].to_h.key?('ancor')
  end

  def certnames_file(options)
    source = JSON.generate(options.values_at('url', 'token_file', 'environment'))
    File.join(Puppet[:vardir], 'ancor', "certnames-#{Digest::SHA256.hexdigest(source)[0, 16]}")
  end

  # One certname on each line, between two empty lines.
  def kept_certnames(options)
    File.read(certnames_file(options))
  rescue SystemCallError
    nil
  end

  # Fetches the list again once a minute, and whenever it is wrong about this node.
  def update_certnames(url, certname, is_known, options)
    file = certnames_file(options)
    is_right = kept_certnames(options)&.include?("\n#{certname}\n") == is_known
    return if is_right && (Time.now - File.mtime(file)).abs < 60

    FileUtils.rm_f(file) unless is_right
    certnames = get(url, 'certnames', options).last.fetch('certnames')
    FileUtils.mkdir_p(File.dirname(file))
    Puppet::FileSystem.replace_file(file, 0o640) { |it| it.write("\n#{certnames.join("\n")}\n") }
  rescue StandardError => e
    Puppet.warning("ancor: cannot update #{file}, so an outage may fail other nodes' catalogs too: #{e.message}")
  end

  def get(url, path, options)
    uri = URI("#{url.chomp('/')}/v1/#{path}")
    query = { environment: options['environment'] }
    query[:without] = 'instances' if options['instances'] == false && path.start_with?('hiera/')
    uri.query = URI.encode_www_form(query.compact)
    headers = { 'Accept' => 'application/json' }
    headers['Authorization'] = "Bearer #{File.read(options['token_file']).split.first}" if options['token_file']

    http = Net::HTTP.new(uri.hostname, uri.port, nil)
    http.use_ssl = uri.scheme == 'https'
    http.verify_mode = OpenSSL::SSL::VERIFY_PEER
    http.ca_file = options['ca_file'] if options['ca_file']
    # A server waits for its store's election, which can take a quarter of a minute.
    http.read_timeout = options.fetch('timeout', 30)
    http.open_timeout = [http.read_timeout, 5].min
    http.max_retries = 0
    response = http.get(uri.request_uri, headers)
    [response.code.to_i, parse(response.body)]
  end

  def parse(text)
    body = JSON.parse(text.to_s.dup.force_encoding(Encoding::UTF_8), max_nesting: false)
    body.is_a?(Hash) ? body : {}
  rescue JSON::ParserError
    {}
  end

  def fail_with(message)
    raise Puppet::DataBinding::LookupError, "ancor: #{message}"
  end
end
