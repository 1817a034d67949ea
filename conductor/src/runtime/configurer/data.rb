# frozen_string_literal: true

require 'json'

# A Hiera backend for the data of the instance that it runs on. Unlike a data file, it interpolates
# nothing, and can give a secret as Sensitive at any depth.
Puppet::Functions.create_function(:'ancor_instance::data') do
  dispatch :lookup_key do
    param 'Variant[String, Numeric]', :key
    param 'Hash', :options
    param 'Puppet::LookupContext', :context
  end

  def lookup_key(key, _options, context)
    context.cache(:data, read) unless context.cache_has_key(:data)
    data = context.cached_value(:data)
    data.key?(key) ? data[key] : context.not_found
  end

  def read
    data = JSON.parse(File.read(ENV.fetch('ANCOR_DATA'), encoding: 'UTF-8'), max_nesting: false)
    data['ancor'].fetch('secret_paths', []).each do |*path, last|
      holder = path.reduce(data) { |value, step| value[step] }
      holder[last] = Puppet::Pops::Types::PSensitiveType::Sensitive.new(holder[last])
    end
    data
  end
end
