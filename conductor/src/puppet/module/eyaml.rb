# frozen_string_literal: true

require 'digest'
require 'json'

# Stands in for `eyaml_lookup_key`, and needs neither hiera-eyaml nor a key. ancor has decrypted the
# values that the instance's role uses, and has written them to a file beside the environment.
Puppet::Functions.create_function(:'ancor_instance::eyaml') do
  dispatch :lookup_key do
    param 'String[1]', :key
    param 'Hash', :options
    param 'Puppet::LookupContext', :context
  end

  def lookup_key(key, options, context)
    path = options.fetch('path')
    data = context.cached_file_data(path) do |text|
      Puppet::Pops::Lookup::HieraConfig.symkeys_to_string(Puppet::Util::Yaml.safe_load(text, [Symbol], path) || {})
    end
    context.not_found unless data.is_a?(Hash) && data.key?(key)
    context.interpolate(decrypt(data[key], key, options))
  end

  def decrypt(value, key, options)
    case value
    when Hash then value.transform_values { |inner| decrypt(inner, key, options) }
    when Array then value.map { |inner| decrypt(inner, key, options) }
    when /ENC\[.*?\]/m then value.gsub(/ENC\[.*?\]/m) { |text| plaintext(text.gsub(/\s/, ''), key, options) }.chomp
    else value.tap { preview&.note_unencrypted(value) unless key == 'lookup_options' }
    end
  end

  def plaintext(ciphertext, key, options)
    digest = Digest::SHA256.hexdigest(ciphertext)
    return preview.plaintext(digest, ciphertext, key, options) if preview

    secrets = JSON.parse(File.read(File.join(Puppet[:environmentpath], 'secrets.json'), encoding: 'UTF-8'))
    secrets.fetch(digest) do
      raise Puppet::DataBinding::LookupError,
            "ancor: this instance was not given the eyaml value of `#{key}`, because its role's catalog did not " \
            'use that value in the plan. Plan the spec again on a machine that has Puppet and the eyaml key'
    end
  end

  # When ancor compiles a catalog for a plan, it supplies the values itself.
  def preview
    Puppet.lookup(:ancor_secrets) { nil }
  end
end
