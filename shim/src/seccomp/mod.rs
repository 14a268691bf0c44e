//! Makes the container's seccomp profile deny CUDA and graphics to a process that has not loaded the limiter.
//!
//! The profile must go on deciding every other call as it did. runc and crun hand its rules to libseccomp, where they
//! have no order: a rule with no condition silences all others on its call, and of two that overlap either may win. So
//! each unmarked request is cut out of every rule that lets it pass, and only then denied.

mod condition;
#[cfg(test)]
mod tests;

use gpuslice_bundle::Spec;
use gpuslice_model::{Context, Error, Result};
use gpuslice_region::mark::{DENIED, marked};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::draft::Draft;
use condition::{Condition, Op};

const PROFILE: &str = "/linux/seccomp";
const RULES: &str = "/linux/seccomp/syscalls";
const IOCTL: &str = "ioctl";
/// Which arguments of `ioctl` are the request, and the address of its struct.
const REQUEST: u32 = 1;
const ADDRESS: u32 = 2;
const ERRNO: &str = "SCMP_ACT_ERRNO";
const EPERM: u64 = 1;
/// crun loads the filter in this annotation, and ignores the profile.
const COMPILED_FILTER: &str = "run.oci.seccomp_bpf_data";

pub fn deny_unmarked(draft: &mut Draft, spec: &Spec) -> Result<()> {
    if spec.annotations.contains_key(COMPILED_FILTER) {
        return Err(refusal(&format!("it comes compiled, in the annotation {COMPILED_FILTER}"), "give it as JSON"));
    }
    let names_no_action = draft.get(PROFILE)["defaultAction"].as_str().is_none_or(str::is_empty);
    if names_no_action && draft.get(RULES).as_array().is_none_or(Vec::is_empty) {
        // A call of an architecture that is not listed kills its thread. There are no `flags`: runc 1.1 refuses any,
        // and later releases and crun take their absence as SECCOMP_FILTER_FLAG_SPEC_ALLOW.
        let architectures = ["SCMP_ARCH_X86_64", "SCMP_ARCH_X86", "SCMP_ARCH_X32"];
        let profile = json!({"defaultAction": "SCMP_ACT_ALLOW", "architectures": architectures, "syscalls": []});
        draft.set(PROFILE, profile)?;
    }
    let Some(rules) = rules_for_ioctl(draft.get(PROFILE))? else { return Ok(()) };
    // Each stays in its place for its other calls: of two rules with no condition, the first counts.
    draft.replace(RULES, names_ioctl, |rule| {
        let others: Vec<&Value> = names(rule).filter(|name| *name != IOCTL).collect();
        let mut rule = rule.clone();
        rule["names"] = json!(others);
        (!others.is_empty()).then_some(rule)
    });
    rules.iter().try_for_each(|rule| draft.add(RULES, rule.to_json()))
}

#[derive(Clone, PartialEq)]
struct Action {
    name: String,
    errno: Option<u64>,
}

impl Action {
    fn read(name: &Value, errno: &Value) -> Self {
        Self { name: name.as_str().unwrap_or_default().into(), errno: errno.as_u64() }
    }

    /// Whether the call may reach the kernel. A tracer or an agent can let it.
    fn passes(&self) -> Result<bool> {
        match self.name.strip_prefix("SCMP_ACT_") {
            Some("ALLOW" | "LOG" | "NOTIFY" | "TRACE") => Ok(true),
            Some("ERRNO" | "TRAP" | "KILL" | "KILL_THREAD" | "KILL_PROCESS") => Ok(false),
            _ => Err(refusal(&format!("the action {:?} is not known", self.name), "correct it, or upgrade gpuslice")),
        }
    }

    fn does_the_same_as(&self, other: &Self) -> bool {
        self.name == other.name && self.errno.unwrap_or(EPERM) == other.errno.unwrap_or(EPERM)
    }
}

/// A rule on `ioctl` that applies if all of its conditions hold. No two of them are on one argument.
#[derive(Clone)]
struct Rule {
    action: Action,
    conditions: Vec<Condition>,
}

impl Rule {
    /// Two conditions on one argument make runc and crun take each condition as a rule of its own.
    fn read(rule: &Value) -> Result<Vec<Self>> {
        let action = Action::read(&rule["action"], &rule["errnoRet"]);
        let all = Option::<Vec<Condition>>::deserialize(&rule["args"])
            .context(|| "cannot read a rule on ioctl in the container's seccomp profile")?
            .unwrap_or_default();
        let repeats = all.iter().enumerate().any(|(at, one)| all[..at].iter().any(|other| other.index == one.index));
        let groups = if repeats { all.into_iter().map(|one| vec![one]).collect() } else { vec![all] };
        Ok(groups.into_iter().map(|conditions| Self { action: action.clone(), conditions }).collect())
    }

    fn to_json(&self) -> Value {
        let mut rule = json!({"names": [IOCTL], "action": self.action.name, "args": self.conditions});
        if let Some(errno) = self.action.errno {
            rule["errnoRet"] = errno.into();
        }
        rule
    }

    fn on(&self, index: u32) -> Option<Condition> {
        self.conditions.iter().copied().find(|condition| condition.index == index)
    }

    fn covers(&self, request: u64) -> bool {
        self.on(REQUEST).is_none_or(|condition| condition.holds_for(request))
    }

    fn with(&self, condition: Condition) -> Self {
        let others = self.conditions.iter().copied().filter(|other| other.index != condition.index);
        Self { action: self.action.clone(), conditions: others.chain([condition]).collect() }
    }

    /// Rules that cover the request with the mark, and no longer without.
    fn narrowed(&self, request: u64) -> Result<Vec<Self>> {
        let Some(condition) = self.on(REQUEST) else {
            return Ok(vec![self.with(Condition::new(REQUEST, Op::Ne, request))]);
        };
        let parts = condition.without(request).ok_or_else(|| {
            refusal(&format!("it compares ioctl's request with {:#x}", condition.value), "use a value of 32 bits")
        })?;
        let mut rules: Vec<Self> = parts.into_iter().map(|part| self.with(part)).collect();
        if !rules.iter().any(|rule| rule.covers(marked(request))) {
            // For a 32-bit program, which cannot have the limiter, the mark is cut off. None of its addresses is so high.
            let address = self.on(ADDRESS).unwrap_or(Condition::new(ADDRESS, Op::Gt, u32::MAX.into()));
            rules.push(self.with(Condition::new(REQUEST, Op::Eq, marked(request))).with(address));
        }
        Ok(rules)
    }
}

/// The rules that take the place of all the profile's on `ioctl`. `None` if it denies the GPU to all as it is.
fn rules_for_ioctl(profile: &Value) -> Result<Option<Vec<Rule>>> {
    let default = Action::read(&profile["defaultAction"], &profile["defaultErrnoRet"]);
    let mut old = Vec::new();
    for rule in profile["syscalls"].as_array().into_iter().flatten().filter(|rule| names_ioctl(rule)) {
        old.extend(Rule::read(rule)?.into_iter().filter(|rule| !rule.action.does_the_same_as(&default)));
    }
    if let Some(first) = old.iter().find(|rule| rule.conditions.is_empty()) {
        if !first.action.passes()? {
            return Ok(None);
        }
        old = vec![first.clone()];
    }

    let passes_one = |rule: &Rule| Ok(rule.action.passes()? && DENIED.iter().any(|&request| rule.covers(request)));
    let passed = old.iter().map(passes_one).collect::<Result<Vec<_>>>()?.contains(&true) || default.passes()?;
    let mut new = DENIED.into_iter().try_fold(old, without_unmarked)?;
    // A program that misses the limiter gets an error, also where the default would kill it.
    if default.name != ERRNO {
        let any = Rule { action: Action { name: ERRNO.into(), errno: None }, conditions: Vec::new() };
        new.extend(DENIED.map(|request| any.with(Condition::new(REQUEST, Op::Eq, request))));
    }
    Ok(passed.then_some(new))
}

fn without_unmarked(rules: Vec<Rule>, request: u64) -> Result<Vec<Rule>> {
    let (mut new, with_mark) = (Vec::new(), marked(request));
    for rule in rules {
        let passes = rule.action.passes()?;
        if passes && rule.covers(request) {
            new.extend(rule.narrowed(request)?);
        } else if !passes && rule.on(REQUEST).is_some() && (rule.covers(request) || rule.covers(with_mark)) {
            return Err(refusal(
                &format!("a rule gives {} for the ioctl request {request:#x} or {with_mark:#x}", rule.action.name),
                "the driver's libraries start with these, so leave both out of it",
            ));
        } else {
            new.push(rule);
        }
    }
    Ok(new)
}

fn names(rule: &Value) -> impl Iterator<Item = &Value> {
    rule["names"].as_array().into_iter().flatten()
}

fn names_ioctl(rule: &Value) -> bool {
    names(rule).any(|name| name == IOCTL)
}

fn refusal(cause: &str, cure: &str) -> Error {
    Error::refused(format!("the container's seccomp profile cannot take gpuslice's rule on ioctl: {cause}"))
        .with_cure(cure)
}
