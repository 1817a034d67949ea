# The balancer.
class role::lb {
  include profile::base
  include profile::lb
}
