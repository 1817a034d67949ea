//! The helpers that templates can call.

use handlebars::{
    Context, Handlebars, Helper, HelperDef, RenderContext, RenderError, RenderErrorReason,
    ScopedJson, handlebars_helper,
};
use serde_json::Value;

pub(super) fn register(engine: &mut Handlebars) {
    handlebars_helper!(json: |value: Json| value.to_string());
    handlebars_helper!(sh: |value: Json| format!("'{}'", as_text(value).replace('\'', r"'\''")));
    handlebars_helper!(first: |list: Json| in_order(list).first().map(|it| (*it).clone()));
    engine.register_helper("json", Box::new(json));
    engine.register_helper("sh", Box::new(sh));
    engine.register_helper("first", Box::new(first));
    engine.register_helper("addresses", Box::new(Addresses));
}

pub(super) fn as_text(value: &Value) -> String {
    value.as_str().map_or_else(|| value.to_string(), String::from)
}

/// Returns the items of a list, or a role's members by index. Names are random, so ordering members
/// by name would change the first member whenever the role grows.
fn in_order(list: &Value) -> Vec<&Value> {
    let Some(members) = list.as_object() else {
        return list.as_array().into_iter().flatten().collect();
    };
    let mut members: Vec<_> = members.values().collect();
    members.sort_by_key(|it| it["index"].as_u64());
    members
}

/// `{{addresses MEMBERS "CHANNEL"}}` gives `HOST:PORT,HOST:PORT`.
struct Addresses;

impl HelperDef for Addresses {
    fn call_inner<'reg: 'rc, 'rc>(
        &self,
        helper: &Helper<'rc>,
        _: &'reg Handlebars<'reg>,
        _: &'rc Context,
        _: &mut RenderContext<'reg, 'rc>,
    ) -> Result<ScopedJson<'rc>, RenderError> {
        let argument = |at| helper.param(at).map(|it| it.value());
        let (Some(members @ Value::Object(_)), Some(Value::String(channel))) =
            (argument(0), argument(1))
        else {
            let usage = "`addresses` takes an imported role and a channel in quotes, like \
                         `{{addresses imports.db \"sql\"}}`";
            return Err(RenderErrorReason::Other(usage.into()).into());
        };
        let address = |member: &Value| {
            let ports = &member[channel];
            let port = ports["port"].as_u64().or(ports["from_port"].as_u64())?;
            Some(format!("{}:{port}", member["ip_address"].as_str()?))
        };
        let addresses: Option<Vec<_>> = in_order(members).into_iter().map(address).collect();
        let missing =
            || RenderErrorReason::Other(format!("the members have no channel `{channel}`"));
        Ok(ScopedJson::Derived(addresses.ok_or_else(missing)?.join(",").into()))
    }
}
