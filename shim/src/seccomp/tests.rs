use gpuslice_region::mark::UNMARKED;
use proptest::prelude::*;

use super::*;
use crate::{draft, writer};

fn edited(profile: &Value) -> Result<Draft> {
    let mut draft = Draft::new(json!({"linux": {"seccomp": profile}}));
    deny_unmarked(&mut draft, &Spec::default()).map(|()| draft)
}

fn on_request(action: &str, op: &str, value: u64) -> Value {
    json!({"names": [IOCTL], "action": action, "args": [{"index": REQUEST, "op": op, "value": value}]})
}

/// As libseccomp has it for a 32-bit program.
fn cut(condition: Condition) -> Condition {
    Condition { value: condition.value & 0xffff_ffff, value_two: condition.value_two & 0xffff_ffff, ..condition }
}

fn near_the_request() -> impl Strategy<Value = u64> {
    let flipped = (0..32u32).prop_map(|bit| UNMARKED ^ 1 << bit);
    prop_oneof![UNMARKED - 3..UNMARKED + 4, flipped, any::<u32>().prop_map(u64::from), Just(0), Just(0xffff_ffff)]
}

proptest! {
    #[test]
    fn a_condition_loses_the_unmarked_request_and_nothing_else(
        op in prop::sample::select(vec![Op::Eq, Op::Ne, Op::Lt, Op::Le, Op::Gt, Op::Ge, Op::MaskedEq]),
        value in near_the_request(),
        tried in prop::collection::vec(near_the_request(), 50),
    ) {
        let whole = Condition { index: REQUEST, op, value, value_two: UNMARKED & value };
        if whole.holds_for(UNMARKED) {
            let parts = whole.without(UNMARKED).unwrap();
            for request in tried.into_iter().chain([UNMARKED, value, value.saturating_sub(1), value.saturating_add(1) & 0xffff_ffff]) {
                let wanted = whole.holds_for(request) && request != UNMARKED;
                prop_assert_eq!(parts.iter().any(|part| part.holds_for(request)), wanted);
                prop_assert_eq!(parts.iter().any(|&part| cut(part).holds_for(request)), wanted);
                let widened = request | !0xffff_ffff;
                if request != UNMARKED {
                    prop_assert_eq!(parts.iter().any(|part| part.holds_for(widened)), whole.holds_for(widened));
                }
            }
        }
    }
}

#[test]
fn a_rule_keeps_its_place_for_its_other_calls() {
    let allow = json!({"names": ["ioctl", "setns"], "action": "SCMP_ACT_ALLOW", "newer": 1});
    let deny = json!({"names": ["setns"], "action": ERRNO, "errnoRet": 22});
    let draft = edited(&json!({"defaultAction": ERRNO, "syscalls": [allow, deny]})).unwrap();

    let rules = draft.get(RULES).as_array().unwrap();
    assert_eq!(rules[..2], [json!({"names": ["setns"], "action": "SCMP_ACT_ALLOW", "newer": 1}), deny]);
    assert!(rules.len() > 2 && rules[2..].iter().all(|rule| rule["names"] == json!([IOCTL])));
}

#[test]
fn a_profile_under_which_cuda_cannot_start_gains_nothing() {
    let lists_others =
        json!({"defaultAction": "SCMP_ACT_KILL", "syscalls": [on_request("SCMP_ACT_ALLOW", "SCMP_CMP_EQ", 7)]});
    let denies_all = json!({"defaultAction": "SCMP_ACT_ALLOW", "syscalls": [{"names": [IOCTL], "action": ERRNO}]});
    for profile in [lists_others, denies_all] {
        assert_eq!(*edited(&profile).unwrap().get(PROFILE), profile);
    }
}

#[test]
fn a_default_that_asks_an_agent_does_not_get_to_pass_the_request() {
    let draft = edited(&json!({"defaultAction": "SCMP_ACT_NOTIFY"})).unwrap();
    for (index, request) in DENIED.into_iter().enumerate() {
        assert_eq!(draft.get(RULES)[index]["action"], ERRNO);
        assert_eq!(draft.get(RULES)[index]["args"][0]["value"], request);
    }
}

#[test]
fn undoing_gives_back_the_profile_or_its_absence() {
    let rules = json!([{"names": ["read", "ioctl"], "action": "SCMP_ACT_ALLOW"}, on_request(ERRNO, "SCMP_CMP_EQ", 7)]);
    let profiles = [json!(null), json!({}), json!({"defaultAction": "SCMP_ACT_KILL", "syscalls": rules})];
    for linux in profiles.map(|profile| json!({"seccomp": profile})).into_iter().chain([json!({})]) {
        let mut draft = Draft::new(json!({"linux": linux}));
        deny_unmarked(&mut draft, &Spec::default()).unwrap();
        let mut json = writer::tests::finished(draft);
        assert_ne!(json["linux"], linux);
        assert!(draft::undo(&mut json));
        assert_eq!(json["linux"], linux);
    }
}
