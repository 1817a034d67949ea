# @summary One member of an imported role, at one of its channels.
type Profile::Server = Struct[{
  name     => String[1],
  host     => String[1],
  port     => Integer[1, 65535],
  password => Optional[Sensitive[String]],
  tls      => Optional[Variant[Boolean, Enum['mutual']]],
}]
