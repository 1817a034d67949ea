# The blog of the ANCOR paper (section 4.2.1): Varnish, WordPress and MariaDB, configured by Puppet.
# It runs on the `docker` site. Each class brings its packages and its ready, reload and drain hooks.
#
#   ancor up blog.yaml
#   ancor backup create    # the posts, and the uploads too
goals:
  blog:
    name: Blog
    description: Readers get posts, and leave comments
    roles: [weblb, webapp, db]

roles:
  weblb:
    name: Varnish balancer
    is_public: true
    exports:
      http: { type: single_port, protocol: tcp, number: 80 }
    imports:
      webapp: http
    implementations:
      default: role::wordpress::weblb::default

  webapp:
    name: WordPress
    min: 2
    exports:
      http: { type: single_port, protocol: tcp }
    imports:
      db: querying
    data:
      # Hiera gives these to the class as its parameters.
      profile::wordpress::blog_title: A blog that ancor built
    implementations:
      default: role::wordpress::webapp::default

  db:
    name: MariaDB
    max: 1
    exports:
      querying: { type: single_port, protocol: tcp }
    volumes:
      # The posts, and the uploads too.
      data: { path: /var/lib/mysql, size: 10GiB }
    implementations:
      default: role::wordpress::db::default
