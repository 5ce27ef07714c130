//! Converts `image`, `build` and `pull_policy`.

use super::{
    draft::Draft,
    node::Node,
    project::{Member, Project},
};

/// Sets what the container runs. Returns false if trueup has no way to get that image.
pub fn convert(draft: &mut Draft) -> Result<bool, String> {
    let node = draft.node;
    let (image, own) = (node.take("image"), node.take("build"));
    let name = image.map(Node::str).transpose()?;
    let build = own.or_else(|| builder(draft.project, name?)?.node.get("build"));
    match (build, image) {
        (Some(build), _) if is_local(build) => {
            convert_build(draft, build)?;
            if let Some(image) = image {
                let why = "left out; trueup builds the image, and gives it a name of its own";
                draft.note(&image.at, "image", why);
            }
        }
        (_, Some(image)) => {
            if image.str()?.split(['/', ':', '@']).any(str::is_empty) {
                let why =
                    "left out, because a part of its image's name is empty; is a variable not set?";
                draft.note(&image.at, "", why);
                return Ok(false);
            }
            draft.set_text("image", image.str()?, &image.at);
            if let Some(build) = own {
                draft.note(
                    &build.at,
                    "build",
                    format!("left out, so the image is pulled; {LOCAL_ONLY}"),
                );
            }
        }
        (Some(build), None) => {
            draft.note(&build.at, "", format!("left out; {LOCAL_ONLY}"));
            return Ok(false);
        }
        (None, None) if node.get("provider").is_some() => {
            draft.note(&node.at, "", "left out; trueup has no equivalent of `provider`");
            return Ok(false);
        }
        (None, None) if !draft.member.is_active => {
            draft.note(&node.at, "", "left out, because it has no `image` or `build`");
            return Ok(false);
        }
        (None, None) => {
            let name = draft.member.name;
            let hint = if node.get("image").is_some() { "; is a variable not set?" } else { "" };
            return Err(node
                .at
                .error(format!("the service `{name}` needs `image` or `build`{hint}")));
        }
    }
    if let Some(policy) = node.take("pull_policy") {
        match policy.str()? {
            "missing" | "if_not_present" | "build" => {}
            // For a built image, this only stops Compose from looking for its name in a registry.
            "never" if draft.spec.contains_key("build") => {}
            _ if draft.spec.contains_key("build") => {
                draft.note(&policy.at, "pull_policy", "left out, because the image is built");
            }
            pull @ ("always" | "never") => draft.set("pull", pull, &policy.at),
            _ => draft.note(
                &policy.at,
                "pull_policy",
                "left out; `pull` is \"missing\", \"always\" or \"never\"",
            ),
        }
    }
    Ok(true)
}

const LOCAL_ONLY: &str = "trueup builds only from a folder and a Dockerfile on this machine";

fn is_local(build: &Node) -> bool {
    let context = build.get("context").and_then(|it| it.text().ok()).map_or("", |it| &it.value);
    !context.contains("://")
        && !context.starts_with("git@")
        && build.get("dockerfile_inline").is_none()
}

/// Returns the service that builds the image with this name.
fn builder<'a>(project: &'a Project, image: &str) -> Option<&'a Member<'a>> {
    let untagged = |name: &str| name.strip_suffix(":latest").unwrap_or(name).to_owned();
    let wanted = untagged(image);
    let builders = project.members.iter().filter(|it| it.node.get("build").is_some());
    let of_it = builders.filter(|member| {
        let default = || format!("{}-{}", project.loaded.name, member.name);
        member.node.get_str("image").map_or_else(default, untagged) == wanted
    });
    of_it.min_by_key(|member| !member.is_active)
}

fn convert_build(draft: &mut Draft, build: &Node) -> Result<(), String> {
    build.entries()?;
    let context = match build.take("context") {
        Some(context) => draft.path(context.str()?, &context.at),
        None => draft.path(".", &build.at),
    };
    draft.set_text("build.context", &context, &build.at);
    for key in ["dockerfile", "target"] {
        if let Some(value) = build.take(key) {
            draft.set_text(&format!("build.{key}"), value.str()?, &value.at);
        }
    }
    if let Some(args) = build.take("args") {
        draft.set_public("build.args", "build.args", args)?;
    }
    if draft.spec["build"].as_object().is_some_and(|table| table.len() == 1) {
        draft.set_text("build", &context, &build.at);
    }
    draft.note_untaken(build, "build");
    Ok(())
}
