# frozen_string_literal: true

module AncorPreview
  # Finds the mistakes that compile, but that fail every run on any machine.
  module Validation
    # What a type's own checks make of these attributes depends on the machine.
    LOCAL = { 'File' => [], 'Exec' => %i[user group] }.freeze
    SERVICE_STATES = %w[running stopped true false].freeze

    # Most resources are the same in many catalogs, and are checked once.
    @valid = {}

    def self.check(catalog, graph)
      catalog.resources.reject(&:virtual?).each do |resource|
        check_attributes(resource) if LOCAL.key?(resource.type)
        next unless resource.type == 'Service' && resource[:ensure].is_a?(String)
        next if SERVICE_STATES.include?(resource[:ensure])

        fail_at(resource, "#{resource.ref}: `ensure` must be running or stopped, and not #{resource[:ensure]}")
      end
      cycle = graph.cycle
      fail_at(cycle.find(&:file), "Found a dependency cycle: #{cycle.first(10).map(&:ref).join(', ')}") if cycle.any?
    end

    def self.fail_at(resource, message)
      raise Puppet::ParseError.new(message, resource&.file, resource&.line)
    end

    def self.check_attributes(resource)
      attributes = resource.to_hash.reject { |name, _| LOCAL[resource.type].include?(name) }
      attributes.reject! { |name, _| Puppet::Type.metaparam?(name) }
      return if attributes.key?(:provider) || !attributes.values.flatten.all? { |it| plain?(it) }

      attributes[:title] = resource.title
      @valid[[resource.type, attributes]] ||= !Puppet::Type.type(resource.type.downcase).new(attributes.dup).nil?
    rescue Puppet::Error => e
      fail_at(resource, e.message)
    end

    # A deferred value is not known before the run.
    def self.plain?(value)
      [String, Symbol, Numeric, TrueClass, FalseClass, NilClass].any? { |it| value.is_a?(it) }
    end
  end
end
