//! Parses an `env_file`, in the format that Docker Compose and dotenv read. Nothing is expanded.

use crate::arml::check_variable_name;
use crate::requirement::{Env, Variable};

/// A mistake in the file. It quotes no value, because a value may be a secret.
#[derive(Debug, PartialEq)]
pub(super) struct Mistake {
    pub line: usize,
    pub message: String,
    pub help: &'static str,
}

/// If a name appears twice, the last value is used.
pub(super) fn parse(text: &str) -> Result<Env, Mistake> {
    let text = text.replace("\r\n", "\n").replace('\r', "\n");
    let (mut rest, mut variables) = (text.trim_start(), Vec::new());
    while !rest.is_empty() {
        let mistake = |message: String, help| {
            let line = text[..text.len() - rest.len()].matches('\n').count() + 1;
            Mistake { line, message, help }
        };
        let line = first_line(rest);
        if line.starts_with('#') {
            rest = rest[line.len()..].trim_start();
            continue;
        }
        let Some((name, _)) = line.split_once('=') else {
            let help = "write `NAME=value`, or start a comment with `#`";
            return Err(mistake("this line has no `=`".into(), help));
        };
        let found = read_value(&rest[name.len() + 1..]);
        let name = name
            .strip_prefix("export")
            .filter(|it| it.starts_with([' ', '\t']))
            .unwrap_or(name)
            .trim();
        check_variable_name(name).map_err(|(_, message, help)| mistake(message, help))?;
        let Some((value, after)) = found.filter(|it| !it.0.contains('\0')) else {
            let help = "close the quote at the end of the value, and use no NUL character";
            return Err(mistake(format!("the value of `{name}` is malformed"), help));
        };
        variables.push((name.into(), Variable::Literal(value.into())));
        rest = after.trim_start();
    }
    Ok(variables.into_iter().collect())
}

fn first_line(text: &str) -> &str {
    text.split('\n').next().unwrap_or_default()
}

/// Returns the value at the start of `text`, and the lines after it.
fn read_value(text: &str) -> Option<(String, &str)> {
    let mut characters = text.trim_start_matches([' ', '\t']).chars();
    let Some(quote @ ('"' | '\'')) = characters.next() else {
        let line = first_line(text);
        let comment = [" #", "\t#"].iter().filter_map(|it| line.find(it)).min();
        return Some((line[..comment.unwrap_or(line.len())].trim().into(), &text[line.len()..]));
    };
    let mut value = String::new();
    loop {
        match characters.next()? {
            found if found == quote => break,
            '\\' if quote == '"' => match characters.next()? {
                'n' => value.push('\n'),
                'r' => value.push('\r'),
                't' => value.push('\t'),
                escaped @ ('"' | '\\' | '$') => value.push(escaped),
                other => value.extend(['\\', other]),
            },
            other => value.push(other),
        }
    }
    let (rest, tail) = (characters.as_str(), first_line(characters.as_str()));
    (tail.trim().is_empty() || tail.trim().starts_with('#')).then(|| (value, &rest[tail.len()..]))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_reads_values_as_people_write_them_and_expands_nothing() {
        let text = "# a comment\r\n\r\n  export A = one two # note\r\nB='x \\n \"$HOME\" {{y}}'\nC=\"a\\tb\\\"\nc\" # note\n\
                    D=\nE=#fff\nF=a=b#c\nexported=1\nG= # none\nF=${F}";
        let env = parse(text).unwrap();
        let found =
            Vec::from_iter(env.literals().map(|it| (it.0.as_str(), it.1.as_str().unwrap())));
        let expected = [
            ("A", "one two"),
            ("B", r#"x \n "$HOME" {{y}}"#),
            ("C", "a\tb\"\nc"),
            ("D", ""),
            ("E", "#fff"),
            ("F", "${F}"),
            ("G", ""),
            ("exported", "1"),
        ];
        assert_eq!(found, expected);
    }

    #[test]
    fn a_mistake_has_its_line_and_quotes_no_value() {
        for line in [
            "hunter2",
            "A='hunter2",
            "A=\"x\"hunter2",
            "hunter2 x=1",
            "ANCOR_IP=hunter2",
            "=hunter2",
        ] {
            let mistake = parse(&format!("OK='a\nb'\n{line}\n")).unwrap_err();
            assert!(mistake.line == 3 && !mistake.message.contains("hunter2"), "{mistake:?}");
        }
    }
}
