profile::base::contacts: { day: only-the-database-knows }
