//! Checks that the manual's IAM policy has exactly the actions that the EC2 provider calls.

use std::collections::BTreeSet;
use std::fs;

use regex_lite::Regex;

use crate::support::CHECKOUT;

/// Returns the actions in the manual's policy, including those that only optional settings need.
pub fn iam_policy() -> BTreeSet<String> {
    let page = fs::read_to_string(format!("{CHECKOUT}/docs/reference/ec2-permissions.md")).unwrap();
    Regex::new(r"\bec2:[A-Z]\w+").unwrap().find_iter(&page).map(|it| it.as_str().into()).collect()
}

#[test]
fn the_policy_has_every_action_and_no_other() {
    let verbs = "Describe|Create|Delete|Run|Start|Terminate|Modify|Attach|Detach|Allocate|Release|Associate|Disassociate|Authorize|Revoke|Replace";
    let action = Regex::new(&format!(r#""((?:{verbs})[A-Z]\w+)"(?:[^:]|$)"#)).unwrap();
    // The provider never calls `CreateTags`, but EC2 requires that permission for any call with
    // tags.
    let mut called = BTreeSet::from(["ec2:CreateTags".to_owned()]);
    for file in fs::read_dir(format!("{CHECKOUT}/conductor/sites/src/ec2")).unwrap() {
        let source = fs::read_to_string(file.unwrap().path()).unwrap();
        called.extend(action.captures_iter(&source).map(|it| format!("ec2:{}", &it[1])));
    }
    let mut allowed = iam_policy();
    allowed.retain(|it| !["ec2:CreateAction", "ec2:ResourceTag"].contains(&it.as_str()));
    assert_eq!(allowed, called);
}
