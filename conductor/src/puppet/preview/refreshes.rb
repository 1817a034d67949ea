# frozen_string_literal: true

module AncorPreview
  # Follows `notify` and `subscribe` through a catalog, as the events of a run would.
  #
  # An event leaves through every class or defined type that contains its resource, and an event for
  # a class or a defined type reaches everything in it. A refreshed resource has an event of its own.
  class Refreshes
    RELOAD = /reload|graceful|\b(SIG)?(HUP|USR[12])\b/.freeze
    RESTART = /restart|\bstop\b|reboot/.freeze
    REFRESHABLE = %w[Exec Mount Service].freeze

    def self.reloads?(resource)
      resource.type == 'Service' && resource[:restart].to_s.match?(RELOAD) && !resource[:restart].to_s.match?(RESTART)
    end

    # Whether refreshing the resource interrupts a service.
    def self.restarts?(resource)
      case resource.type
      when 'Service' then !reloads?(resource) && !%w[stopped false].include?(resource[:ensure].to_s)
      when 'Exec' then Array(resource[:refresh] || resource[:command] || resource.title).join(' ').match?(RESTART)
      else false
      end
    end

    def initialize(catalog)
      @catalog = catalog
      @parents = Hash.new { |all, ref| all[ref] = [] }
      @children = Hash.new { |all, ref| all[ref] = [] }
      @targets = Hash.new { |all, ref| all[ref] = [] }
      @found = {}
      catalog.edges.each do |edge|
        @parents[edge.target.ref] << edge.source
        @children[edge.source.ref] << edge.target
      end
      catalog.resources.each do |resource|
        @targets[resource.ref].concat(named(resource[:notify]))
        named(resource[:subscribe]).each { |source| @targets[source.ref] << resource }
      end
    end

    # The services, commands and mounts that a change of the resource refreshes.
    def of(resource)
      found = {}
      queue = [resource]
      until queue.empty?
        direct(queue.pop).each { |it| queue << (found[it.ref] = it) unless found.key?(it.ref) }
      end
      found.values
    end

    private

    def direct(resource)
      @found[resource.ref] ||= begin
        targets = closure(resource, @parents).flat_map { |it| @targets[it.ref] }
        targets.flat_map { |it| closure(it, @children) }.select { |it| REFRESHABLE.include?(it.type) }
      end
    end

    def closure(resource, edges, found = {})
      found[resource.ref] = resource
      edges[resource.ref].each { |it| closure(it, edges, found) unless found.key?(it.ref) }
      found.values
    end

    def named(references)
      [references].flatten.compact.filter_map { |it| @catalog.resource(it.to_s) }
    end
  end
end
