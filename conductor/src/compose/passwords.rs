//! Recognizes a password by the name of its variable, or by the text around it.

use std::collections::BTreeSet;
use std::ops::Range;

use super::pattern;

pattern!(
    SECRET_NAME,
    r"(?i:PASSW(OR)?D|PASSPHRASE|SECRET|(^|[_.-]|DB)(PASS|TOKEN|APIKEY|CREDENTIALS?|SALT)($|[_.-])|[_.-](KEY|PWD?|AUTH)$|SENTRY_DSN)|[a-z](Pass|Token|Key)$"
);
pattern!(
    SETTING_NAME,
    r"(?i)(^|[_.-])PUBLIC[_.-]?KEY$|[_.-](FILE|PATH|DIR|LEN(GTH)?|LIFETIME|TTL|EXPIR\w*|TIMEOUT|ENABLED|NAME|METHOD|TYPE|HEADER|USER(NAME)?|HOST|PORT|UR[LI])$"
);
pattern!(PLAIN_VALUE, r"(?i)^\s*(true|false|yes|no|on|off|none|\d{1,2}|/run/secrets/.*)?\s*$");

// In the rest, the group that matches is the password. NUL separates the arguments of a command.
pattern!(
    IN_ADDRESS,
    r"://[^/:@\s\x00]*:([^/\s\x00]+|\d*[^\d/\s\x00][^@,\s\x00]*)@|^[\w.-]+:(\S+)@(?:tcp|unix)?\("
);
pattern!(
    AFTER_MARKER,
    concat!(
        r"(?im)(?:--[\w.-]*(?:pass|password|passwd|secret|token|masterauth)[ \x00=]+",
        r"|(?:redis|valkey)-cli[^;|&]*[ \x00]-a[ \x00]",
        r"|mysql\w*[^;|&]*[ \x00]-p",
        r"|curl[^;|&]*[ \x00](?:-u|--user)[ \x00][\w.@-]+:",
        r"|^[ \t]*(?:requirepass|masterauth)[ \t]+",
        r#"|(?:password|passwd|pwd|secret|token)(?:=|["'\]]*[ \t]*[:=][ \t]+|["']:))"#,
        r#"(?:"([^"\x00]+)"|'([^'\x00]+)'|([^\s\x00"';&{-][^\s\x00"';&]*))"#,
    )
);
pattern!(EXPANSION, r"\$(?:[{(]|(\w+))");

pub(super) fn is_secret(name: &str, value: &str) -> bool {
    // In an address only the password is secret, and the host must stay readable.
    SECRET_NAME.is_match(name)
        && !SETTING_NAME.is_match(name)
        && !PLAIN_VALUE.is_match(value)
        && !IN_ADDRESS.is_match(value)
}

/// The parts of a text that their surroundings mark as passwords. A part that reads one of the
/// `variables` is no password itself.
pub(super) fn marked(text: &str, variables: &BTreeSet<String>) -> Vec<Range<usize>> {
    let is_expanded = |it: &str| {
        EXPANSION
            .captures_iter(it)
            .any(|it| it.get(1).is_none_or(|name| variables.contains(name.as_str())))
    };
    let all = IN_ADDRESS.captures_iter(text).chain(AFTER_MARKER.captures_iter(text));
    let passwords = all
        .filter(|it| !it[0].starts_with("--no-"))
        .filter_map(|it| it.iter().skip(1).flatten().next());
    let passwords =
        passwords.filter(|it| !is_expanded(it.as_str()) && !PLAIN_VALUE.is_match(it.as_str()));
    passwords.map(|it| it.range()).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_mark_passwords_and_not_settings_about_them() {
        for name in [
            "PGPASSWORD",
            "DB_PASS",
            "accessToken",
            "REPUBLIC_DB_PASSWORD",
            "api.key",
            "JWT_SECRET",
        ] {
            assert!(is_secret(name, "sesame"), "{name}");
        }
        for name in [
            "DB_PASSWORD_FILE",
            "PASSWORD_MIN_LEN",
            "JWT_PUBLIC_KEY",
            "KEY_CONVERTER",
            "BYPASS",
            "PWD",
        ] {
            assert!(!is_secret(name, "sesame"), "{name}");
        }
    }

    #[test]
    fn text_marks_passwords() {
        for (text, expected) in [
            ("postgres://u:a/b+c=@db/app", Some("a/b+c=")),
            ("postgres://u:$word@db", Some("$word")),
            ("redis://:p@ss@cache:6379/0", Some("p@ss")),
            ("app:sesame@tcp(db:3306)/app", Some("sesame")),
            ("serve\0--db-password\0sesame\0x", Some("sesame")),
            ("Host=db;Password=sesame;Port=1", Some("sesame")),
            (r#"{"password":"open sesame"}"#, Some("open sesame")),
            ("rails['db_password'] = 'sesame'", Some("sesame")),
            ("port 1\nrequirepass sesame\n", Some("sesame")),
            ("curl -fu\0x -u admin:sesame localhost", Some("sesame")),
            ("http://host:8080/a@b", None),
            ("postgres://u:$KNOWN@db", None),
            ("server --requirepass \"${OTHER}\"", None),
            ("app --no-password serve", None),
        ] {
            let found = marked(text, &["KNOWN".into()].into());
            assert_eq!(
                Vec::from_iter(found.into_iter().map(|it| &text[it])),
                Vec::from_iter(expected),
                "{text}"
            );
        }
    }
}
