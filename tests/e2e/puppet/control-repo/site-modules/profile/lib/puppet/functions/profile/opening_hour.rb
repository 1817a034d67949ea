Puppet::Functions.create_function(:'profile::opening_hour') do
  def opening_hour
    9
  end
end
