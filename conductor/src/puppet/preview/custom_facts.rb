# frozen_string_literal: true

require 'ipaddr'

module AncorPreview
  # Evaluates the modules' custom facts for an instance, from that instance's other facts.
  #
  # A fact that runs a command, reads a file or opens a connection would describe this machine. Such
  # a fact is stopped at that point, and keeps the value that the instance last reported, if any.
  # This keeps the preview accurate. It is no sandbox.
  class CustomFacts
    # Not a StandardError, so that a fact's own `rescue` does not hide it.
    class NeedsInstance < Exception; end

    # The constants that a fact may use here. Any other top-level constant stops the fact.
    PURE = %i[ArgumentError Array Comparable Exception FalseClass Float Hash IPAddr Integer JSON Math NilClass
              Numeric Range Regexp RuntimeError Set StandardError String Symbol TrueClass].freeze

    STOP = Module.new do
      def self.const_missing(*)
        raise(NeedsInstance)
      end

      def self.method_missing(*)
        raise(NeedsInstance)
      end

      def self.open(*)
        raise(NeedsInstance)
      end
    end

    # Replaces the methods of Kernel that reach the machine.
    module NoMachine
      %i[` exec open spawn system].each { |name| define_method(name) { |*| raise NeedsInstance } }
      def require(*)
        true
      end
    end

    # The part of Facter's resolutions that a fact without side effects needs.
    class Resolution
      include NoMachine
      attr_reader :path, :conditions, :code

      def initialize(path, options)
        @path = path
        @conditions = []
        @weight = options[:weight]
        @code = proc { options[:value] }
      end

      def confine(*names, &test)
        @conditions << [names.first, test]
      end

      def setcode(command = nil, &code)
        @code = command ? proc { raise NeedsInstance } : code
      end

      def has_weight(weight)
        @weight = weight
      end

      def weight
        @weight || @conditions.size
      end
    end

    def self.dig(facts, name)
      name.to_s.split('.').reduce(facts) { |value, key| value.fetch(key, nil) if value.is_a?(Hash) }
    end

    def initialize(folder)
      @modules = "#{folder}/modules/"
      @resolutions = Hash.new { |all, name| all[name] = [] }
      @unreadable = Dir.glob('*/facts.d/*', base: @modules)
      Dir.glob('*/lib/facter/**/*.rb', base: @modules).sort.each { |path| read(path) }
    end

    # Returns all of an instance's facts, and the files of the facts that could not be evaluated.
    def add_to(facts)
      @facts = facts.dup
      @unseen = @unreadable.dup
      @outcomes = {}
      @resolutions.each_key do |name|
        value(name)
      rescue NeedsInstance
        next
      end
      [@facts, @unseen.uniq]
    end

    # Facts call this method, `[]` and `add` as methods of `Facter`.
    def value(name)
      raise NeedsInstance unless @facts

      top = name.to_s.split('.').first
      resolve(top) if @resolutions.key?(top) && !@outcomes.key?(top)
      raise NeedsInstance if @outcomes[top] != :known && !@facts.key?(top)

      CustomFacts.dig(@facts, name)
    end

    def [](name)
      Struct.new(:value).new(value(name))
    end

    alias fact []

    def add(name, options = {}, &block)
      resolution = Resolution.new(@path, options)
      resolution.instance_eval(&block) if block
      @resolutions[name.to_s] << resolution
    end

    private

    def read(path)
      @path = path
      scope = Module.new.extend(NoMachine)
      (Object.constants - PURE - [:Facter]).each { |name| scope.const_set(name, STOP) }
      scope.const_set(:Facter, facter)
      scope.module_eval(File.read(@modules + path, encoding: 'UTF-8'), @modules + path)
      # A file that defines no fact is a helper, whose effect is unknown here.
      @unreadable << path if @resolutions.values.flatten.none? { |it| it.path == path }
    rescue NeedsInstance, StandardError, ScriptError
      @unreadable << path
    end

    def facter
      facts = self
      Module.new do
        %i[add value fact []].each do |name|
          define_singleton_method(name) { |*arguments, &block| facts.public_send(name, *arguments, &block) }
        end
        %i[debug warn].each { |name| define_singleton_method(name) { |*| nil } }
        def self.const_missing(*)
          raise(NeedsInstance)
        end
      end
    end

    def resolve(name)
      @outcomes[name] = :pending
      suitable = @resolutions[name].select { |it| it.conditions.all? { |condition| holds?(*condition) } }
      found = suitable.sort_by { |it| -it.weight }.lazy.map { |it| it.code.call }.reject(&:nil?).first
      @facts[name] = JSON.parse(JSON.generate([found])).first unless found.nil?
      @outcomes[name] = :known
    rescue NeedsInstance, StandardError, ScriptError
      @unseen.concat(@resolutions[name].map(&:path))
    end

    def holds?(subject, test)
      return test.call(*(subject ? [value(subject)] : [])) if test

      subject.all? do |name, wanted|
        actual = value(name).to_s.downcase
        Array(wanted).any? { |it| it.is_a?(Regexp) ? it.match?(actual) : it.to_s.downcase == actual }
      end
    end
  end
end
