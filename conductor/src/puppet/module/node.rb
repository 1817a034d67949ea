# frozen_string_literal: true

require 'json'
require 'puppet/node'
require 'puppet/indirector/code'

# Classifies the instance for `puppet apply`, as a master and a certificate would. Puppet evaluates a
# classifier's classes after the main manifest, so those classes see its variables and defaults.
class Puppet::Node::AncorInstance < Puppet::Indirector::Code
  desc "Gives a node the classes and the pp_role in ancor's data."

  def find(request)
    data = JSON.parse(File.read(ENV.fetch('ANCOR_DATA'), encoding: 'UTF-8'), max_nesting: false)
    node = Puppet::Node.new(request.key, classes: data['classes'], environment: request.environment)
    extensions = { 'pp_role' => data['ancor']['role'] }
    node.define_singleton_method(:trusted_data=) { |trusted| super(trusted.merge('extensions' => extensions)) }
    node.fact_merge(request.options[:facts])
    save(node.facts, ENV['ANCOR_FACTS']) if ENV['ANCOR_FACTS'] && node.facts
    node
  end

  private

  # ancor compiles later plans with these facts.
  def save(facts, path)
    File.write(path, JSON.generate(facts.values), perm: 0o600)
  rescue JSON::GeneratorError, EncodingError => e
    Puppet.info("ancor: the facts are not saved: #{e.message}")
  end
end
