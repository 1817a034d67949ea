<?php
// Managed by Puppet. Stops WordPress's update checks and every other request that it would make.
add_filter('pre_http_request', fn() => new WP_Error('http_request_not_executed', 'Requests are off.'));
