# frozen_string_literal: true

module AncorPreview
  # Supplies eyaml values to one compilation, and records which ones it uses.
  #
  # A catalog normally gets a stand-in for each value. Nothing that a manifest derives from a
  # stand-in, such as a hash or Base64, can reveal the secret in a plan.
  class Secrets
    def initialize(request, decrypts)
      @request = request
      @decrypts = decrypts
      @used = {}
      @unencrypted = []
    end

    def plaintext(digest, ciphertext, key, options)
      known = @request['secrets']
      needs_key = !known.key?(digest) && (@decrypts || @request['reveals'])
      @used[digest] ||= needs_key ? decrypt(ciphertext, key, options) : nil
      @request['reveals'] ? known[digest] || @used[digest] : "#{@request['stand_in']}#{digest[0, 32]}"
    end

    # Whoever put a value in an eyaml file may consider it secret, even if it is not encrypted.
    def note_unencrypted(value)
      @unencrypted << value if value.is_a?(String) && value.length >= 8 && value.valid_encoding?
    end

    def answer
      { secrets: @used, unencrypted: @unencrypted.uniq }
    end

    private

    def decrypt(ciphertext, key, options)
      unless Puppet.features.hiera_eyaml?
        raise "this machine's Puppet has no hiera-eyaml. Install it, as with `apt install hiera-eyaml`"
      end

      %w[encryptor utils options parser/parser].each { |it| require "hiera/backend/eyaml/#{it}" }
      Dir.chdir(@request['key_folder']) do
        Hiera::Backend::Eyaml::Options.set(options)
        tokens = Hiera::Backend::Eyaml::Parser::ParserFactory.hiera_backend_parser.parse(ciphertext)
        text = tokens.map(&:to_plain_text).join.force_encoding(Encoding::UTF_8)
        text.valid_encoding? ? text : raise('its value is not UTF-8 text')
      end
    rescue StandardError => e
      raise Puppet::Error, "cannot decrypt `#{key}` of #{options['path']}: #{e.message}. The key that hiera.yaml " \
                           'names must be on the machine that plans. It is sent to no instance'
    end
  end
end
