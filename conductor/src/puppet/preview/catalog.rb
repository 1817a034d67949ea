# frozen_string_literal: true

require 'digest'
require_relative 'graph'
require_relative 'refreshes'
require_relative 'validation'

module AncorPreview
  # A compiled catalog in the terms of a run's report: only the resources that can change a machine,
  # with concatenated and served files as the files that they become.
  class Catalog
    # These attributes order a run, or affect only how Puppet makes a change.
    IGNORED = %w[alias audit backup before checksum loglevel logoutput notify require schedule show_diff stage
                 subscribe tag validate_cmd].freeze
    INERT = %w[Anchor Class Concat_fragment Filebucket Node Schedule Stage].freeze
    SERVED = %r{\Apuppet://[^/]*/modules/([^/]+)/?(.*)\z}.freeze
    SYNONYMS = { 'Package' => { 'present' => 'installed' }, 'Service' => { 'true' => 'running', 'false' => 'stopped' } }.freeze
    OWNER_ONLY = /[1-7]00\z|go(=(,|\z)|-\w*r)/.freeze
    MOST_TEXT_BYTES = 256 << 10

    attr_reader :resources

    def initialize(catalog, folder, environment)
      @catalog = catalog
      @folder = folder
      @environment = environment
      @graph = Graph.new(catalog)
      Validation.check(catalog, @graph)
      @refreshes = Refreshes.new(catalog, @graph)
      @deferred = []
      @resources = {}
      catalog.resources.reject(&:virtual?).each { |resource| add(resource) }
    end

    # The services for which a refresh is only a reload.
    def reloaded
      @catalog.resources.select { |it| Refreshes.reloads?(it) }.map(&:ref)
    end

    def restarting_commands
      @catalog.resources.select { |it| it.type == 'Exec' && Refreshes.restarts?(it) }.map(&:ref)
    end

    # The files of the types, providers and deferred functions in use. Their edits do not show in a catalog.
    def plugins
      types = @catalog.resources.map { |it| it.type.downcase }.uniq.grep(/\A\w+\z/).join(',')
      patterns = ["type/{#{types}}.rb", "provider/{#{types}}{.rb,/*.rb}"]
      patterns += @deferred.uniq.map { |name| "{,parser/}functions/#{name.gsub('::', '/')}.rb" }
      Dir.glob(patterns.map { |it| "*/lib/puppet/#{it}" }, base: "#{@folder}/modules")
    end

    private

    def add(resource)
      return if INERT.include?(resource.type) || resource.resource_type.is_a?(Puppet::Resource::Type)

      attributes = resource.parameters.to_h { |name, value| [name.to_s, value] }.compact
      resource.sensitive_parameters.each { |name| attributes[name.to_s] = sensitive(attributes[name.to_s]) }
      synonym = SYNONYMS.dig(resource.type, attributes['ensure'].to_s)
      attributes['ensure'] = synonym if synonym
      case resource.type
      when 'File' then add_file(resource, resource.ref, attributes)
      when 'Concat_file' then add_concatenation(resource, attributes)
      else store(resource, resource.ref, attributes)
      end
    end

    def add_file(resource, ref, attributes)
      sources = served_to(resource, attributes['source'])
      return store(resource, ref, attributes) if sources.empty?

      attributes = attributes.reject { |name, _| name == 'source' }
      return store(resource, ref, attributes.merge('content' => File.binread(sources[0]))) if File.file?(sources[0])

      store(resource, ref, attributes)
      return unless [true, 'true', 'remote'].include?(attributes['recurse'])

      shared = attributes.slice('owner', 'group', 'mode', 'show_diff')
      sources.take(attributes['sourceselect'].to_s == 'all' ? sources.size : 1).reverse_each do |source|
        paths_in(source, Array(attributes['ignore'])).each do |path|
          own = File.file?("#{source}/#{path}") ? { 'content' => File.binread("#{source}/#{path}") } : {}
          inner = "File[#{File.join(attributes['path'] || resource.title, path)}]"
          store(resource, inner, shared.merge(own)) unless @graph.find(inner)
        end
      end
    end

    def paths_in(folder, ignored)
      Dir.glob('**/*', File::FNM_DOTMATCH, base: folder).reject do |path|
        path.split('/').any? { |name| name == '.' || ignored.any? { |it| File.fnmatch?(it.to_s, name) } }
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
          source = served_to(resource, parameters.delete(:source)).first
          content = source ? File.read(source, encoding: 'UTF-8') : parameters[:content] || "(#{resource[:source]})\n"
          content = content.unwrap if hidden?(content)
          parameters[:content] = content.is_a?(String) ? content.dup : "#{JSON.generate([plain(content)])}\n"
        end
        catalog.add_resource(Puppet::Type.type(resource.type.downcase).new(parameters.merge(title: resource.title)))
      end
      catalog.resource(file.ref).should_content
    end

    # The sources of a resource that modules serve, up to the first one that comes from elsewhere.
    def served_to(resource, sources)
      sources = Array(sources)
      paths = sources.map { |it| served(it) }.take_while(&:itself)
      found = paths.select { |it| File.exist?(it) }
      if found.empty? && !paths.empty? && paths.size == sources.size && resource[:ensure].to_s != 'absent'
        Validation.fail_at(resource, "#{resource.ref}: no module has #{sources.join(' or ')}")
      end
      found
    end

    def served(source)
      name, path = source.to_s.match(SERVED)&.captures
      name && @environment.module(name)&.then { |it| File.join(it.path, 'files', path) }
    end

    def private_file?(attributes)
      attributes['show_diff'].to_s == 'false' || attributes['mode'].to_s.match?(OWNER_ONLY)
    end

    def store(resource, ref, attributes)
      file = resource.type == 'File_line' ? @graph.find("File[#{attributes['path']}]") : nil
      is_private = private_file?(file ? file.parameters.transform_keys(&:to_s) : attributes)
      attributes = attributes.reject { |name, _| IGNORED.include?(name) }.to_h do |name, value|
        is_secret = name.match?(/password|secret/) && value.is_a?(String) || (%w[content line].include?(name) && is_private)
        [name, plain(is_secret ? sensitive(value) : value)]
      end
      # A command that runs only when it is refreshed does not run because it has changed.
      is_applied = [resource[:noop], resource.type == 'Exec' && resource[:refreshonly]].none? { |it| it.to_s == 'true' }
      refreshed = is_applied ? @refreshes.of(resource) : []
      running = is_applied && resource.type == 'Exec' ? [resource, *refreshed] : refreshed
      @resources[ref] = { attributes: attributes, file: in_bundle(resource.file), line: resource.line,
                          refreshes: refreshed.map(&:ref).sort, restarts: running.any? { |it| Refreshes.restarts?(it) } }
    end

    def in_bundle(path)
      path&.delete_prefix("#{@folder}/modules/")&.sub("#{@folder}/environments/production", '.environment')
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
      @deferred << value.name if value.respond_to?(:arguments)
      JSON.generate(plain(value._pcore_init_hash))
    end

    def text(value)
      value = value.dup.force_encoding(Encoding::UTF_8)
      unless value.valid_encoding? && value.bytesize <= MOST_TEXT_BYTES && !value.include?("\0")
        return opaque("[#{value.bytesize} bytes]", value)
      end

      source = value.start_with?('puppet:') && served(value)
      source && File.file?(source) ? opaque(value, File.binread(source)) : value.gsub(@folder, '')
    end

    def opaque(label, bytes)
      { '$label' => label, '$digest' => Digest::SHA256.hexdigest(bytes) }
    end
  end
end
