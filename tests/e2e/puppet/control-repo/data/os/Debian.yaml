apache::mod::mime::mime_support_package: media-types
