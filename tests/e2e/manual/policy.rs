//! The manual's IAM policy has exactly the actions that the provider for EC2 calls.

use std::collections::BTreeSet;
use std::fs;

use regex_lite::Regex;

use crate::support::CHECKOUT;

/// The actions in the manual's policy, with those that it lists for options.
pub fn iam_policy() -> BTreeSet<String> {
    let page = fs::read_to_string(format!("{CHECKOUT}/docs/reference/ec2-permissions.md")).unwrap();
    Regex::new(r"\bec2:[A-Z]\w+").unwrap().find_iter(&page).map(|it| it.as_str().into()).collect()
}

#[test]
fn the_policy_has_every_action_and_no_other() {
    let verbs = "Describe|Create|Delete|Run|Start|Terminate|Modify|Attach|Detach|Allocate|Release|Associate|Disassociate|Authorize|Revoke|Replace";
    let action = Regex::new(&format!(r#""((?:{verbs})[A-Z]\w+)"(?:[^:]|$)"#)).unwrap();
    // EC2 asks for this one when a call has tags.
    let mut called = BTreeSet::from(["ec2:CreateTags".to_owned()]);
    for file in fs::read_dir(format!("{CHECKOUT}/conductor/sites/src/ec2")).unwrap() {
        let source = fs::read_to_string(file.unwrap().path()).unwrap();
        called.extend(action.captures_iter(&source).map(|it| format!("ec2:{}", &it[1])));
    }
    let mut allowed = iam_policy();
    allowed.retain(|it| !["ec2:CreateAction", "ec2:ResourceTag"].contains(&it.as_str()));
    assert_eq!(allowed, called);
}
