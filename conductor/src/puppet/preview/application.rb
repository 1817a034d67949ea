# frozen_string_literal: true

require 'json'
require 'puppet/application'
require 'timeout'
require_relative '../../ancor_preview/catalog'
require_relative '../../ancor_preview/custom_facts'
require_relative '../../ancor_preview/failure'
require_relative '../../ancor_preview/secrets'

# `puppet ancor_preview` compiles the catalogs that its standard input asks for, and applies none.
# compile.rs describes the request and the answer.
#
# Ruby cannot unload a plugin, so each version of the code is compiled in a fork of this process.
class Puppet::Application::AncorPreview < Puppet::Application
  SECONDS_PER_CATALOG = 300

  # Puppet's own packages include these types, and Debian's have them as separate modules.
  CORE_TYPES = %w[augeas cron host mount selboolean selmodule ssh_authorized_key sshkey yumrepo].freeze

  # Records the files that Hiera reads.
  module DataFiles
    def cached_file_data(path, &block)
      Puppet.lookup(:ancor_data_files) { [] } << path.to_s
      super
    end
  end

  # Records each Sensitive value of one line, because a manifest may unwrap it into other text.
  module SensitiveValues
    def initialize(value)
      Puppet.lookup(:ancor_secrets) { nil }&.note_unencrypted(value) if value.is_a?(String) && !value.include?("\n")
      super
    end
  end

  # Puppet parses a template again at every call of `epp`, which is most of the cost of many catalogs.
  module ParsedTemplates
    PARSED = {}

    def parse_file(path)
      PARSED[[path, Puppet[:strict]]] ||= super
    end
  end

  # Puppet adds each provider to `$LOADED_FEATURES`, and Ruby 3.1 then resolves every path in that list
  # again. That takes a second for `package` and `service` alone. A preview uses no provider.
  module UnlistedProviders
    def mark_loaded(name, file)
      return super unless name.to_s.start_with?('puppet/provider/')

      loaded[cleanpath(name).chomp('.rb')] = [file, File.mtime(file)]
    end
  end

  def setup
    Puppet::Util::Log.newdestination(:console)
    Puppet::Util::Log.level = :err
  end

  def main
    request = JSON.parse($stdin.read.force_encoding(Encoding::UTF_8), max_nesting: false)
    # A module's Ruby code may print, so the answer gets a stream of its own.
    answer = $stdout.dup
    $stdout.reopen($stderr)
    use_facts(request['versions'][0]['nodes'][0]['facts'])
    Puppet::Pops::Lookup::FunctionContext.prepend(DataFiles)
    Puppet::Pops::Types::PSensitiveType::Sensitive.prepend(SensitiveValues)
    Puppet::Pops::Parser::EvaluatingParser::EvaluatingEppParser.prepend(ParsedTemplates)
    Puppet::Util::Autoload.singleton_class.prepend(UnlistedProviders)
    %i[file exec service package].each { |type| Puppet::Type.type(type) }
    readers = request['versions'].map { |version| in_fork { compile_all(version, request) } }
    answer.write("[#{readers.map(&:read).join(',')}]")
    answer.flush
    exit(Process.waitall.all? { |_, status| status.success? })
  end

  private

  def in_fork
    reader, writer = IO.pipe
    fork do
      writer.write(JSON.generate(yield, max_nesting: false))
      writer.close
      exit!(true)
    end
    writer.close
    reader
  end

  # Types and functions may ask Facter directly, which would describe this machine.
  def use_facts(facts)
    Facter.define_singleton_method(:value) { |name| ::AncorPreview::CustomFacts.dig(facts, name) }
    Facter.define_singleton_method(:[]) { |name| Struct.new(:value).new(value(name)) }
    Facter.define_singleton_method(:fact) { |name| self[name] }
  end

  def compile_all(version, request)
    folder = version['folder']
    Puppet[:environmentpath] = "#{folder}/environments"
    Puppet[:hiera_config] = "#{folder}/hiera/hiera.yaml"
    base = Puppet::Node::Environment.split_path(Puppet[:basemodulepath]) + [Puppet[:vendormoduledir]].compact
    # The module path of the command line leads to this application, and would hide the environment's.
    Puppet.settings.patch_value(:modulepath, ["#{folder}/modules", *base].join(File::PATH_SEPARATOR), :cli)
    loader = Puppet::Environments::Cached.new(Puppet::Environments::Directories.new(Puppet[:environmentpath], base))
    environment = Puppet.override(environments: loader) { loader.get!(:production) }
    Puppet.override(environments: loader, current_environment: environment) do
      define_core_types(environment)
      custom_facts = ::AncorPreview::CustomFacts.new(folder)
      version['nodes'].map do |node|
        compile(node, environment, folder, custom_facts, ::AncorPreview::Secrets.new(request, node['decrypts']))
      end
    end
  end

  def define_core_types(environment)
    CORE_TYPES.reject { |name| Puppet::Util::Autoload.get_file("puppet/type/#{name}", environment) }.each do |name|
      Puppet::Type.newtype(name) do
        newparam(:name, namevar: true)
        define_singleton_method(:valid_parameter?) { |_| true }
      end
    end
  end

  def compile(input, environment, folder, custom_facts, secrets)
    facts, unseen = custom_facts.add_to(input['facts'])
    failure = ::AncorPreview::Failure.new(folder, facts)
    files = []
    compiled = Puppet.override(ancor_secrets: secrets, ancor_data_files: files) do
      Timeout.timeout(SECONDS_PER_CATALOG) { Puppet::Parser::Compiler.compile(node(input, facts, environment, folder)) }
    end
    catalog = ::AncorPreview::Catalog.new(compiled, folder, environment)
    own = "#{folder}/environments/production/"
    files = files.select { |path| path.start_with?(own) }.map { |path| File.expand_path(path).delete_prefix(own) }
    { resources: catalog.resources, reloaded: catalog.reloaded, restarting_commands: catalog.restarting_commands,
      unseen: unseen + catalog.plugins, data_files: files.uniq, **secrets.answer }
  rescue StandardError, ScriptError, SystemStackError => e
    { error: failure.describe(e), **secrets.answer }
  end

  def node(input, facts, environment, folder)
    data = input['data']
    name = data['ancor']['instance']
    ENV['ANCOR_DATA'] = "#{folder}/data.json"
    File.write(ENV['ANCOR_DATA'], JSON.generate(data, max_nesting: false), perm: 0o600)
    use_facts(facts)
    # The catalog must be judged by the rules of the instance's Puppet, and not of this one.
    is_strict = facts['puppetversion'].to_i >= 8
    Puppet[:strict] = is_strict ? :error : :warning
    Puppet[:strict_variables] = is_strict

    node_facts = Puppet::Node::Facts.new(name).tap { |it| it.values = facts }
    node = Puppet::Node.new(name, classes: data['classes'], environment: environment, facts: node_facts)
    node.merge(facts)
    node.add_server_facts({})
    trusted = Puppet::Context::TrustedInformation.new('local', name, {}).to_h
    node.trusted_data = trusted.merge('extensions' => { 'pp_role' => data['ancor']['role'] })
    node
  end
end

# Puppet finds an application by this spelling of its name.
Puppet::Application::Ancor_preview = Puppet::Application::AncorPreview
