# frozen_string_literal: true

module AncorPreview
  # Describes why a catalog did not compile.
  class Failure
    MISSING = /(?:not find (?:declared )?class|Unknown (?:resource type|function):|type not found:) '?:*(\w+)/.freeze
    FACT = /\$::(\w+)\b(?!:)|(?:facts\[|facts\.(?:dig|get)\(|\bfact\()['"](\w+)/.freeze
    PREAMBLE = /(Could not parse for environment \w+|Evaluation Error): |Error while evaluating an? [\w ]+, /.freeze
    PLACE = / ?\(file: ([^,()]+)(?:, line: (\d+))?(?:, column: (\d+))?\)/.freeze
    ERB_PLACE = /Filepath: (\S+\.erb)\s+Line: (\d+)/.freeze
    YAML_PLACE = /Unable to parse \(([^()]+)\).* at line (\d+) column (\d+)/.freeze

    def initialize(folder, facts)
      @folder = folder
      @facts = facts
    end

    def describe(error)
      message = error.message.dup.force_encoding(Encoding::UTF_8).scrub
      file, line, column = place(error, message)
      message = message.gsub(PLACE, '').sub(/ on node \S+\z/, '').sub(/(not find class \S+) for \S+/, '\1').gsub(prefixes, '')
      { message: message.gsub(PREAMBLE, '').strip,
        file: file&.sub(prefixes) { |prefix| prefix.end_with?('production/') ? '.environment/' : '' },
        line: line&.to_i, column: column&.to_i,
        is_syntax: message.match?(/Syntax error|Could not parse for environment|Unable to parse/),
        missing_module: message[MISSING, 1]&.downcase,
        absent_fact: absent_fact(message, file, line&.to_i) }
    end

    private

    def prefixes
      %r{#{Regexp.escape(@folder)}/(?:modules|environments/production)/}
    end

    # The first place in a message is the innermost, such as a line of a template.
    def place(error, message)
      found = message.match(YAML_PLACE) || message.match(ERB_PLACE) || message.match(PLACE)
      return found.captures if found

      %i[file line pos].map { |part| error.public_send(part) if error.respond_to?(part) }
    end

    # Names a fact that the catalog lacked, if that may have caused the error. An undefined value,
    # or a call of `fail`, may come from anywhere in the file.
    def absent_fact(message, file, line)
      variable = message[/Unknown variable: '::(\w+)'/, 1]
      return variable if variable
      return hierarchy_facts.first if message.match?(/expects a value for parameter|did not find a value/)
      return if !line || !File.file?(file.to_s) || message.match?(MISSING)

      lines = File.binread(file).lines
      failing = lines[line - 1].to_s
      text = message.include?('Undef') || failing.match?(/\bfail\b/) ? lines.join : failing
      text.scan(FACT).flatten.compact.find { |name| !@facts.key?(name) }
    end

    def hierarchy_facts
      path = "#{@folder}/environments/production/hiera.yaml"
      names = File.file?(path) ? File.binread(path).scan(/%\{(?:::)?facts\.(\w+)/).flatten : []
      names.reject { |name| @facts.key?(name) }
    end
  end
end
