# The database.
class role::db {
  include profile::base
  include profile::db
}
