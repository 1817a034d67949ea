# Makes Ruby start Puppet sooner. It changes nothing in Puppet.

require 'fileutils'

# Ruby compiles over a thousand files at each start. This keeps their bytecode in a folder beside
# this file. Only files from packages are cached, since the tests edit the others.
folder = "#{__dir__}/ruby-cache"
RubyVM::InstructionSequence.define_singleton_method(:load_iseq) do |path|
  next unless path.include?('/usr/')

  cached = folder + path
  next load_from_binary(File.binread(cached)) if File.exist?(cached)

  compile_file(path).tap do |code|
    FileUtils.mkdir_p(File.dirname(cached))
    # Another process may read the file at any time, so it appears at once.
    partial = "#{cached}.#{Random.urandom(8).unpack1('H*')}"
    File.binwrite(partial, code.to_binary)
    File.rename(partial, cached)
  end
end

# Puppet looks for optional libraries, and Ruby spends a fifth of a run on suggesting other names for them.
DidYouMean.correct_error(LoadError, DidYouMean::NullChecker)
