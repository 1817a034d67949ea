//! Judges logins between simulated machines, from the values and the files that they were sent.

use ancor_compiler::bundle::Bundle;
use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::Value;

use crate::cloud::Machine;

/// What every simulated machine prints when it is asked for its key.
pub const PUBLIC_KEY: &str = "\
-----BEGIN PUBLIC KEY-----
MFkwEwYHKoZIzj0CAQYIKoZIzj0DAQcDQgAEsd3K8YCsjFoU3gR+dQXPpQpGTHn/
YKUO5fkqGqy/zyp8dvbAFfmRMtCSL1BAoTkDPLe8iVOg1eWTMIDo2vllwg==
-----END PUBLIC KEY-----
";

/// Adds to uploaded data the name of the authority that signed the certificate, as `issuer`, and
/// those of the authorities in the CA file, as `roots`.
pub fn with_certificates(mut data: Value, files: &Bundle) -> Value {
    for (key, name) in [("issuer", "/tls/cert.pem"), ("roots", "/tls/ca.pem")] {
        if let Some((_, file)) = files.iter().find(|it| it.0.ends_with(name)) {
            let text = String::from_utf8_lossy(&file.bytes);
            data[key] = text.split("-----").skip(2).step_by(4).map(issuer_of).collect();
        }
    }
    data
}

fn issuer_of(base64: &str) -> String {
    let der = BASE64_STANDARD.decode(String::from_iter(base64.split_whitespace())).unwrap();
    let at = der.windows(15).position(|it| it == b"ancor authority").unwrap();
    String::from_utf8(der[at..at + usize::from(der[at - 1])].into()).unwrap()
}

pub fn refusals(machines: &[Machine]) -> Vec<String> {
    let mut found = Vec::new();
    for (name, own) in machines.iter().filter_map(|it| Some((&it.name, it.using.as_ref()?))) {
        for (member, listed) in entries(&own["imports"]).flat_map(|it| entries(it.1)) {
            let running =
                machines.iter().find(|it| it.name == *member).and_then(|it| it.using.as_ref());
            let Some(theirs) = running else { continue };
            for (channel, it) in entries(listed) {
                let accepted = &theirs["exports"][channel]["accepted_secrets"];
                let logs_in =
                    entries(&it["secrets"]).all(|(key, value)| has(&accepted[key], value));
                let connects = it["tls"].is_null()
                    || has(&own["roots"], &theirs["issuer"][0])
                        && has(&theirs["roots"], &own["issuer"][0]);
                found.extend((!logs_in || !connects).then(|| format!("{member} refuses {name}")));
            }
        }
    }
    found
}

fn entries(value: &Value) -> impl Iterator<Item = (&String, &Value)> {
    value.as_object().into_iter().flatten()
}

fn has(list: &Value, item: &Value) -> bool {
    list.as_array().is_some_and(|it| it.contains(item))
}
