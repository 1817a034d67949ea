profile::base::contacts: { day: frontend }
profile::web::title_text: Lending library
