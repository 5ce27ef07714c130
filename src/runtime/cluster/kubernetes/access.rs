//! Builds a client from a kubeconfig, and describes its errors.

use std::{
    collections::HashMap,
    env,
    error::Error,
    io::{self, IsTerminal},
    iter,
    path::PathBuf,
};

use kube::{
    Client, Config,
    client::AuthError,
    config::{ExecConfig, ExecInteractiveMode, KubeConfigOptions, Kubeconfig},
};
use serde::Deserialize;
use serde_json::json;

use crate::{
    model::{
        Fields, fields,
        text::{root_cause, shorten},
    },
    os::{self, Folder, tls},
    secrets::dotenv,
};

#[derive(Deserialize)]
pub struct Spec {
    /// One or more paths, separated by colons.
    kubeconfig: Option<String>,
    context: Option<String>,
    namespace: Option<String>,
}

impl Spec {
    fn config(&self, folder: &Folder) -> Result<Kubeconfig, String> {
        let usual = || env::home_dir().unwrap_or_default().join(".kube/config");
        let paths: Vec<PathBuf> = self
            .kubeconfig
            .as_ref()
            .map_or_else(|| vec![usual()], |all| env::split_paths(all).collect());
        let mut there: Vec<_> = paths.iter().map(|path| folder.root().join(path)).collect();
        if there.iter().any(|path| path.exists()) {
            there.retain(|path| path.exists());
        }
        there.iter().try_fold(Kubeconfig::default(), |all, path| {
            let merged = Kubeconfig::read_from(path).and_then(|next| all.merge(next));
            merged.map_err(|error| format!("cannot use {}: {}", path.display(), root_cause(&error)))
        })
    }

    /// Returns the context and namespace that the spec currently resolves to.
    pub fn current(&self, folder: &Folder) -> Option<Fields> {
        let config = self.config(folder).ok()?;
        let name = self.context.clone().or(config.current_context)?;
        let context = config.contexts.into_iter().find(|it| it.name == name)?.context?;
        let namespace = self.namespace.clone().or(context.namespace).unwrap_or("default".into());
        Some(fields::of(&json!({ "context": name, "namespace": namespace })))
    }

    /// Builds a client that defaults to the spec's namespace.
    pub(super) async fn client(&self, folder: &Folder) -> Result<Client, String> {
        let options = KubeConfigOptions { context: self.context.clone(), ..Default::default() };
        let mut config = (Config::from_custom_kubeconfig(self.config(folder)?, &options).await)
            .map_err(|error| format!("cannot use the kubeconfig: {}", root_cause(&error)))?;
        config.proxy_url = None;
        config.default_namespace = self.namespace.clone().unwrap_or(config.default_namespace);
        if let Some(plugin) = &mut config.auth_info.exec {
            prepare(plugin, folder)?;
        }
        // Building the client runs the credential plug-in.
        os::blocking(|| Client::try_from(config).map_err(|error| describe_error(&error))).await
    }
}

/// Passes the variables in `.env` to a credential plug-in. Variables set in the kubeconfig take
/// precedence.
fn prepare(plugin: &mut ExecConfig, folder: &Folder) -> Result<(), String> {
    let variable = |(name, value)| HashMap::from([("name".into(), name), ("value".into(), value)]);
    let given = plugin.env.take().unwrap_or_default();
    plugin.env = Some(dotenv::read(folder)?.into_iter().map(variable).chain(given).collect());
    if !io::stdin().is_terminal() {
        plugin.interactive_mode = Some(ExecInteractiveMode::Never);
    }
    Ok(())
}

pub(super) fn describe_error(error: &kube::Error) -> String {
    let mut causes = iter::successors(Some(error as &dyn Error), |&cause| cause.source());
    // Do not use kube's own messages for these errors: they include the plug-in's variables and
    // output.
    let plugin = "the kubeconfig's credential plug-in";
    match (error, causes.find_map(<dyn Error>::downcast_ref)) {
        (kube::Error::Api(status), _) => {
            format!("Kubernetes returned {}: {}", status.code, status.message)
        }
        (_, Some(AuthError::AuthExecRun { out, .. })) => {
            let stderr = shorten(String::from_utf8_lossy(&out.stderr).trim(), 300);
            format!(
                "{plugin} failed ({}): {stderr}; put the variables that it needs in .env",
                out.status
            )
        }
        (_, Some(AuthError::AuthExecParse(_))) => format!("{plugin} printed no ExecCredential"),
        (_, Some(AuthError::AuthExecStart(why))) => {
            format!("cannot run {plugin}: {}", root_cause(why))
        }
        _ => format!("cannot reach Kubernetes: {}", tls::cause(error)),
    }
}
