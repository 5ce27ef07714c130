//! Converts a process's readiness or liveness probe to `health`.

use std::path::{Component, Path};

use serde_json::{Map, Value, json};

use super::{process::Process, section::Section};

/// The default time that trueup waits for a first passing check, in seconds.
const GRACE: u64 = 60;

impl Process<'_> {
    pub(super) fn health(&mut self) {
        let key = "readiness_probe";
        let (mut key, mut probe) = (key, self.given.section(key));
        if probe.is_empty() {
            key = "liveness_probe";
            probe = self.given.section(key);
        } else if self.given.take("liveness_probe").is_some() {
            self.note(
                "liveness_probe",
                "left out; a failing readiness probe also triggers a restart",
            );
        }
        let (mut exec, mut http) = (probe.section("exec"), probe.section("http_get"));
        let mut health = if let Some(command) = exec.text("command") {
            let enter = self.enter(&mut exec).unwrap_or_default();
            json!({ "command": self.script(&format!("{key}.exec.command"), &(enter + &command)) })
        } else if probe.is_empty() && http.is_empty() {
            return;
        } else if let Some(health) = self.http_check(key, &mut http) {
            health
        } else {
            return self.note(
                key,
                "left out; `health.http` supports only plain HTTP on loopback with a fixed port",
            );
        };
        for (key, field) in [("period_seconds", "interval"), ("timeout_seconds", "timeout")] {
            if let Some(seconds @ 1..) = self.number_in(&mut probe, key) {
                health[field] = format!("{seconds}s").into();
            }
        }
        if let Some(count @ 1..) = self.number_in(&mut probe, "failure_threshold") {
            health["failures"] = count.into();
        }
        if let Some(seconds @ 1..) = self.number_in(&mut probe, "initial_delay_seconds") {
            health["grace"] = format!("{}s", seconds.saturating_add(GRACE)).into();
        }
        // process-compose ignores this key too.
        probe.ignore(&["success_threshold"]);
        self.set("health", health);
        for section in [probe, exec, http] {
            section.note_unconverted(self.converted);
        }
    }

    /// Returns a `cd` command from the process's directory, where checks run, to the probe's
    /// `working_dir`.
    fn enter(&mut self, exec: &mut Section) -> Option<String> {
        let theirs = exec.text("working_dir").filter(|theirs| *theirs != self.working_dir)?;
        let steps = Path::new(&self.working_dir).components().filter(|it| *it != Component::CurDir);
        let back = steps.map(|step| matches!(step, Component::Normal(_)).then_some("../"));
        let back = if theirs.starts_with('/') { Some(String::new()) } else { back.collect() };
        let back = back.filter(|_| !theirs.contains('$') && !self.working_dir.contains('$'));
        if back.is_none() {
            let subject = exec.subject("working_dir");
            self.converted.note(subject, "left out; the check runs in the process's folder");
        }
        Some(format!("cd {} && ", shell_words::quote(&(back? + &theirs))))
    }

    fn http_check(&mut self, key: &str, http: &mut Section) -> Option<Value> {
        let is_local = |host: String| ["127.0.0.1", "localhost", "0.0.0.0"].contains(&&*host);
        let mut setting = |key| http.text(key).map(|it| self.words.setting(&it).unwrap_or(it));
        let is_reached = setting("host").is_none_or(is_local)
            && setting("scheme").is_none_or(|scheme| scheme.eq_ignore_ascii_case("http"));
        let path = self.words.field(&http.text("path").unwrap_or_default()).ok()?;
        let port = if http.has("port") { self.number_in(http, "port") } else { Some(80) };
        let path = format!("/{}", path.trim_start_matches('/'));
        let mut health = json!({ "http": path, "port": port.filter(|_| is_reached)? });
        let fill = |(name, value): (String, String)| {
            let value = self.field(&format!("{key}.http_get.headers.{name}"), &value)?;
            Some((name, Value::from(value)))
        };
        let headers: Map<_, _> = http.pairs("headers").into_iter().filter_map(fill).collect();
        if !headers.is_empty() {
            health["headers"] = headers.into();
        }
        Some(health)
    }
}
