# Makes `puppet apply` start sooner on a Ruby from 3.1 to 3.2.2, such as Debian 12's.
return unless Gem::Requirement.new('>= 3.1', '< 3.2.3').satisfied_by?(Gem.ruby_version)

require 'puppet'
return unless Puppet.version.start_with?('7.')

# Puppet looks for each plugin in every gem, and the image has all the gems of Rails.
Puppet::Util::RubyGems::Gems18Source.prepend(Module.new do
  def directories
    @directories ||= super.select { |it| File.directory?("#{it}/puppet") || File.directory?("#{it}/hiera") }
  end
end)

# Puppet adds each plugin to $LOADED_FEATURES by hand. After that, these Rubies resolve the path of
# every loaded file again (Ruby's bug 19246). `require` makes the same entry without that cost.
# Only the first load of a plugin that ships with Puppet goes this way, and never a module's.
Puppet::Util::Autoload.singleton_class.prepend(Module.new do
  own = Puppet.method(:settings).source_location.first.delete_suffix('.rb') + '/'

  define_method(:load_file) do |name, environment|
    file = get_file(name.to_s, environment)
    is_first = file&.start_with?(own) && !$LOADED_FEATURES.include?(file) && !loaded?(name.to_s)
    next super(name, environment) unless is_first

    loaded[cleanpath(name.to_s).chomp('.rb')] = [file, File.mtime(file)]
    require file
    true
  end
end)
