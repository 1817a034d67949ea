# frozen_string_literal: true

module AncorPreview
  # The containment and the relationships of a catalog's resources.
  class Graph
    # A reference may give one of these attributes in place of a title.
    NAMES = %i[name path command alias].freeze

    def initialize(catalog)
      @catalog = catalog
      @parents = Hash.new { |all, ref| all[ref] = [] }
      @children = Hash.new { |all, ref| all[ref] = [] }
      catalog.edges.each do |edge|
        @parents[edge.target.ref] << edge.source
        @children[edge.source.ref] << edge.target
      end
      @by_name = catalog.resources.flat_map do |resource|
        NAMES.flat_map { |it| Array(resource.parameters[it]) }.map { |name| ["#{resource.type}[#{name}]", resource] }
      end.to_h
    end

    def find(reference)
      @catalog.resource(reference.to_s) || @by_name[reference.to_s]
    end

    # Each pair of resources that a metaparameter relates, with the earlier one first.
    def relationships(forwards, backwards)
      @catalog.resources.flat_map do |resource|
        named(resource, forwards).map { |it| [resource, it] } + named(resource, backwards).map { |it| [it, resource] }
      end
    end

    # The resource, and each class or defined type around it.
    def with_containers(resource)
      closure(resource, @parents).values
    end

    # The resource, and everything in it.
    def with_contents(resource)
      closure(resource, @children).values
    end

    # Returns the resources on a cycle of relationships, if there is one. Automatic ones are unknown here.
    def cycle
      edges = relationships(%i[before notify], %i[require subscribe]).map { |a, b| [[a.ref, :end], [b.ref, :start]] }
      @catalog.resources.each do |resource|
        edges << [[resource.ref, :start], [resource.ref, :end]]
        @children[resource.ref].each do |it|
          edges << [[resource.ref, :start], [it.ref, :start]] << [[it.ref, :end], [resource.ref, :end]]
        end
      end
      left = without_sources(without_sources(edges).map(&:reverse))
      left.map { |(ref, _), _| ref }.uniq.map { |ref| @catalog.resource(ref) }
    end

    private

    # Removes the edges from each vertex that no edge leads to, until there is no such vertex.
    def without_sources(edges)
      outgoing = edges.group_by(&:first)
      incoming = edges.map(&:last).tally
      queue = outgoing.keys.reject { |it| incoming.key?(it) }
      until queue.empty?
        (outgoing.delete(queue.pop) || []).each { |_, to| queue << to if (incoming[to] -= 1).zero? }
      end
      outgoing.values.flatten(1)
    end

    def closure(resource, edges, found = {})
      found[resource.ref] = resource
      edges[resource.ref].each { |it| closure(it, edges, found) unless found.key?(it.ref) }
      found
    end

    def named(resource, metaparameters)
      metaparameters.map { |it| resource[it] }.flatten.compact.filter_map { |it| find(it) }
    end
  end
end
