$region = 'north'

node default {
  include ancor
}
