# frozen_string_literal: true

require 'json'

# A Hiera backend for the data of the instance that it runs on. Unlike a data file, it interpolates
# nothing, and can give a secret as Sensitive at any depth.
#
# It stands in for `ancor::hiera` in an environment's hierarchy, so it has that backend's `prefix`. As
# the global layer, it adds the role's class to the environment's `classes` instead of hiding them.
Puppet::Functions.create_function(:'ancor_instance::data') do
  dispatch :lookup_key do
    param 'Variant[String, Numeric]', :key
    param 'Hash', :options
    param 'Puppet::LookupContext', :context
  end

  def lookup_key(key, options, context)
    return { 'classes' => { 'merge' => 'unique' } } if key == 'lookup_options' && options['is_global']

    context.cache(:data, read(options['prefix'])) unless context.cache_has_key(:data)
    data = context.cached_value(:data)
    data.key?(key) ? data[key] : context.not_found
  end

  def read(prefix)
    data = JSON.parse(File.read(ENV.fetch('ANCOR_DATA'), encoding: 'UTF-8'), max_nesting: false)
    data['ancor'].fetch('secret_paths', []).each do |*path, last|
      holder = path.reduce(data) { |value, step| value[step] }
      holder[last] = Puppet::Pops::Types::PSensitiveType::Sensitive.new(holder[last])
    end
    data.transform_keys { |key| "#{prefix}#{key}" }
  end
end
