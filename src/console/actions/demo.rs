//! The demo's own commands: ship a bad release, and bring a rush of visitors.

use super::{Done, change};
use crate::{
    console::state::Console,
    kinds::{service, var},
    model::Address,
    ops::{Assignment, Count, Edit},
};

/// The demo's variable, and the value for which its sample server fails.
const BAD_RELEASE: (&str, &str) = ("release", "3");
/// The service that sends the demo's traffic, and its count during a rush.
const RUSH: (&str, u32) = ("www-visitors", 3);

impl Console {
    pub fn can_ship_bad_release(&self) -> bool {
        self.vars()
            .any(|(address, value)| address.name() == BAD_RELEASE.0 && value != BAD_RELEASE.1)
    }

    pub fn ship_bad_release(&mut self) -> Done {
        if !self.can_ship_bad_release() {
            return Err(format!(
                "the bad release is out; press {} to take it back",
                self.key_for("take-back")
            ));
        }
        let address = Address::new(var::KIND, BAD_RELEASE.0).map_err(|error| error.to_string())?;
        self.perform(
            change(&address, Edit::Set(vec![Assignment::of_var(BAD_RELEASE.1.to_owned())])),
            true,
        );
        Ok(())
    }

    /// Returns whether there is a rush, or `None` if the visitors have been deleted.
    pub fn has_rush(&self) -> Option<bool> {
        let visitors = self.store.records.get(&Address::new(service::KIND, RUSH.0).ok()?)?;
        Some(service::count(&visitors.spec) > 1)
    }

    pub fn toggle_rush(&mut self) -> Done {
        let count = if self.has_rush() == Some(true) { 1 } else { RUSH.1 };
        self.perform_once(change(&self.find(RUSH.0)?, Edit::Scale(Count::To(count))))
    }
}
