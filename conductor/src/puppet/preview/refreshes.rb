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

    def initialize(catalog, graph)
      @graph = graph
      @found = {}
      @targets = graph.relationships([:notify], [:subscribe]).group_by { |source, _| source.ref }
      @copies = catalog.resources.select { |it| it.type == 'File' && it[:source].is_a?(String) }
                       .group_by { |it| graph.find("File[#{it[:source].delete_prefix('file://')}]")&.ref }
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

    # A file whose `source` is the resource changes with it.
    def direct(resource)
      @found[resource.ref] ||= begin
        sources = [resource, *@copies[resource.ref]].flat_map { |it| @graph.with_containers(it) }
        targets = sources.flat_map { |it| @targets.fetch(it.ref, []) }.map(&:last)
        targets.flat_map { |it| @graph.with_contents(it) }.select { |it| REFRESHABLE.include?(it.type) }
      end
    end
  end
end
