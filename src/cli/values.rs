//! The values that a command line gives to a spec's parameters.

use std::path::Path;

use ancor_compiler::arml::Values;
use ancor_conductor::Result;
use ancor_conductor::source::ParameterValues;
use ancor_conductor::source::confidential::{decode_text, parse_parameter_values};
use serde_json::Value;

use super::error::CliError;
use super::options::ValueOptions;
use super::value_files::{self, ValueFiles};

impl ValueOptions {
    /// Single values override `--values` files, and a later file overrides an earlier one. Call
    /// this once, because a file may be a pipe.
    pub fn assignments(&self) -> Result<ParameterValues> {
        let (mut single, mut files) = (ParameterValues::new(), ValueFiles::default());
        let mut give = |name: &String, value: Value| {
            let conflicts =
                single.insert(name.clone(), value.clone()).is_some_and(|it| it != value);
            if conflicts { Err(CliError::TwoValues { name: name.clone() }) } else { Ok(()) }
        };
        for (name, text) in &self.set {
            give(name, text.as_str().into())?;
        }
        // Neither error repeats the argument, because a stray `$` would make it the secret itself.
        for (name, path) in &self.set_file {
            let unread = |cause| CliError::UnreadableValue { name: name.clone(), cause };
            let bytes = files.read(Path::new(path)).map_err(|it| unread(it.to_string()))?;
            give(name, decode_text(&bytes).map_err(unread)?.into())?;
        }
        for (name, variable) in &self.set_env {
            let unset = |_| CliError::UnsetVariable { name: name.clone() };
            give(name, std::env::var(variable).map_err(unset)?.into())?;
        }
        self.unset.iter().try_for_each(|name| give(name, Value::Null))?;

        let mut all = ParameterValues::new();
        for path in &self.values {
            let name = value_files::name(path);
            let unread = |cause| CliError::UnreadableValues { file: name.clone(), cause };
            all.extend(parse_parameter_values(&name, &files.read(path).map_err(unread)?)?);
        }
        all.extend(single);
        Ok(all)
    }

    /// Returns the values for a stateless command, which has no stored values to add.
    pub fn stateless(&self) -> Result<Values> {
        Ok(Values { given: self.assignments()?, ..Values::default() })
    }
}
