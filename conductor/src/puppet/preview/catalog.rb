# frozen_string_literal: true

require 'digest'
require 'set'
require_relative 'refreshes'

module AncorPreview
  # A compiled catalog in the terms of a run's report: only the resources that can change a machine,
  # with concatenated and served files as the files that they become.
  class Catalog
    # These attributes order a run, or affect only how Puppet makes a change.
    IGNORED = %w[alias audit backup before checksum loglevel logoutput notify require schedule show_diff stage
                 subscribe tag validate_cmd].freeze
    INERT = %w[Anchor Class Concat_fragment Filebucket Node Schedule Stage].freeze
    SERVED = %r{\Apuppet://[^/]*/modules/([^/]+)/?(.*)\z}.freeze
    MOST_TEXT_BYTES = 256 << 10

    attr_reader :resources

    def initialize(catalog, folder, environment)
      @catalog = catalog
      @folder = folder
      @environment = environment
      @refreshes = Refreshes.new(catalog)
      @resources = {}
      catalog.resources.reject(&:virtual?).each { |resource| add(resource) }
    end

    # The services for which a refresh is only a reload.
    def reloaded
      @catalog.resources.select { |it| Refreshes.reloads?(it) }.map(&:ref)
    end

    # The files of the types and providers in use. Their edits do not show in a catalog.
    def plugins
      types = @catalog.resources.map { |it| it.type.downcase }.uniq.grep(/\A\w+\z/).join(',')
      Dir.glob("*/lib/puppet/{type/{#{types}}.rb,provider/{#{types}}{.rb,/*.rb}}", base: "#{@folder}/modules")
    end

    private

    def add(resource)
      return if INERT.include?(resource.type) || resource.resource_type.is_a?(Puppet::Resource::Type)

      attributes = resource.parameters.to_h { |name, value| [name.to_s, value] }.compact
      resource.sensitive_parameters.each { |name| attributes[name.to_s] = sensitive(attributes[name.to_s]) }
      case resource.type
      when 'File' then add_file(resource, resource.ref, attributes)
      when 'Concat_file' then add_concatenation(resource, attributes)
      else store(resource, resource.ref, attributes)
      end
    end

    def add_file(resource, ref, attributes)
      source = served(attributes['source'])
      return store(resource, ref, attributes) unless source

      attributes = attributes.reject { |name, _| name == 'source' }
      return store(resource, ref, attributes.merge('content' => File.binread(source))) if File.file?(source)

      store(resource, ref, attributes)
      return unless [true, 'true', 'remote'].include?(attributes['recurse'])

      shared = attributes.slice('owner', 'group', 'mode', 'show_diff')
      Dir.glob('**/*', File::FNM_DOTMATCH, base: source).reject { |it| File.basename(it) == '.' }.each do |path|
        own = File.file?("#{source}/#{path}") ? { 'content' => File.binread("#{source}/#{path}") } : {}
        inner = File.join(attributes['path'] || resource.title, path)
        store(resource, "File[#{inner}]", shared.merge(own)) unless @catalog.resource('File', inner)
      end
    end

    # The concat module builds the content during the run, so its own code must do that here.
    def add_concatenation(resource, attributes)
      path = attributes['path'] || resource.title
      fragments = @catalog.resources.select do |it|
        it.type == 'Concat_fragment' &&
          ([path, resource.title].include?(it[:target]) || (resource[:tag] && it[:tag] == resource[:tag]))
      end
      content = concatenate(resource, fragments)
      content = sensitive(content) if fragments.any? { |it| it.sensitive_parameters.any? || hidden?(it[:content]) }
      kept = attributes.slice('ensure', 'owner', 'group', 'mode', 'show_diff')
      store(resource, "File[#{path}]", kept.merge('content' => content))
    end

    def concatenate(file, fragments)
      catalog = Puppet::Resource::Catalog.new(@catalog.name, @environment)
      [file, *fragments].each do |resource|
        parameters = resource.to_hash.reject { |name, _| name != :tag && IGNORED.include?(name.to_s) }
        if resource.type == 'Concat_fragment'
          source = served(parameters.delete(:source))
          content = source ? File.read(source, encoding: 'UTF-8') : parameters[:content] || "(#{resource[:source]})\n"
          parameters[:content] = (hidden?(content) ? content.unwrap : content).to_s.dup
        end
        catalog.add_resource(Puppet::Type.type(resource.type.downcase).new(parameters.merge(title: resource.title)))
      end
      catalog.resource(file.ref).should_content
    end

    # Finds the first of a resource's sources, if a module serves it.
    def served(sources)
      Array(sources).each do |source|
        name, path = source.to_s.match(SERVED)&.captures
        return nil unless name

        found = @environment.module(name)&.then { |it| File.join(it.path, 'files', path) }
        return found if found && File.exist?(found)
      end
      nil
    end

    def store(resource, ref, attributes)
      is_private = [false, 'false'].include?(attributes['show_diff']) || attributes['mode'].to_s.match?(/[1-7]00\z/)
      attributes = attributes.reject { |name, _| IGNORED.include?(name) }.to_h do |name, value|
        is_secret = name.match?(/password|secret/) && value.is_a?(String) || (name == 'content' && is_private)
        [name, plain(is_secret ? sensitive(value) : value)]
      end
      refreshed = @refreshes.of(resource)
      file = resource.file&.delete_prefix("#{@folder}/modules/")&.sub("#{@folder}/environments/production", '.environment')
      @resources[ref] = { attributes: attributes, file: file, line: resource.line, refreshes: refreshed.map(&:ref).sort,
                          restarts: refreshed.any? { |it| Refreshes.restarts?(it) } }
    end

    def sensitive(value)
      hidden?(value) ? value : Puppet::Pops::Types::PSensitiveType::Sensitive.new(value)
    end

    def hidden?(value)
      value.is_a?(Puppet::Pops::Types::PSensitiveType::Sensitive)
    end

    # Converts a value to JSON. A value that must not or cannot be shown is replaced with its digest.
    def plain(value)
      case value
      when Puppet::Pops::Types::PSensitiveType::Sensitive then opaque('[secret]', JSON.generate([plain(value.unwrap)]))
      when Puppet::Pops::Types::PBinaryType::Binary then text(value.binary_buffer)
      when Hash then value.to_h { |key, inner| [key.to_s, plain(inner)] }
      when Array then value.map { |inner| plain(inner) }
      when String then text(value)
      when Integer, true, false, nil then value
      else value.respond_to?(:_pcore_init_hash) ? opaque('[deferred]', deferred(value)) : value.to_s
      end
    end

    def deferred(value)
      JSON.generate(plain(value._pcore_init_hash))
    end

    def text(value)
      value = value.dup.force_encoding(Encoding::UTF_8)
      unless value.valid_encoding? && value.bytesize <= MOST_TEXT_BYTES && !value.include?("\0")
        return opaque("[#{value.bytesize} bytes]", value)
      end

      source = served(value)
      source && File.file?(source) ? opaque(value, File.binread(source)) : value.gsub(@folder, '')
    end

    def opaque(label, bytes)
      { '$label' => label, '$digest' => Digest::SHA256.hexdigest(bytes) }
    end
  end
end
