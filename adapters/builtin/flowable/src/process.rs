//! Reads one process instance, mostly from the history, which outlives its tasks.

use std::collections::BTreeSet;

use assent_adapter::http::{Request, Response};
use assent_adapter::{Call, Error, Json, Result, encode};
use serde::Deserialize;
use serde::de::DeserializeOwned;

use crate::id::Id;
use crate::instant::Instant;
use crate::settings::Settings;

/// The page size. Every list is read as one page, because pages shift while the process runs.
const MAX_ROWS: usize = 1000;

/// A client for the process instance `id`.
pub struct Process<'a> {
    pub settings: &'a Settings,
    pub call: &'a Call,
    pub id: Id,
}

/// A historic process instance.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Instance {
    pub end_time: Option<Instant>,
    pub end_activity_id: Option<String>,
    pub delete_reason: Option<String>,
    #[serde(default)]
    pub variables: Variables,
}

/// A historic task, open or ended.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Task {
    pub id: String,
    #[serde(rename = "taskDefinitionKey")]
    pub node: String,
    assignee: Option<String>,
    pub start_time: Instant,
    pub end_time: Option<Instant>,
    pub delete_reason: Option<String>,
    #[serde(default)]
    pub variables: Variables,
}

/// A task from the runtime API.
#[derive(Deserialize)]
pub struct OpenTask {
    pub id: String,
    #[serde(rename = "taskDefinitionKey")]
    pub node: String,
}

/// The variables of a process instance or a task.
#[derive(Default, Deserialize)]
pub struct Variables(Vec<Variable>);

#[derive(Deserialize)]
struct Variable {
    name: String,
    value: Option<Json>,
}

impl Variables {
    /// Returns the value of the variable `name` as text. `None` if it is missing or not a scalar.
    pub fn get_text(&self, name: &str) -> Option<String> {
        self.0.iter().find(|variable| variable.name == name)?.value.as_ref()?.scalar_text()
    }

    /// The text values of the variables whose names start with `prefix`.
    pub fn list_with_prefix(&self, prefix: &str) -> impl Iterator<Item = String> {
        let matching = self.0.iter().filter(move |variable| variable.name.starts_with(prefix));
        matching.filter_map(|variable| variable.value.as_ref()?.scalar_text())
    }
}

impl Process<'_> {
    /// Fetches the historic instance with its variables. `None` if the history does not have it.
    pub fn fetch_instance(&self) -> Result<Option<Instance>> {
        let query = [("includeProcessVariables", "true")];
        Ok(self.list_rows("history/historic-process-instances", &query)?.pop())
    }

    /// The variables of the running instance, or `None` if it is not running. Unlike the
    /// history, these are always current.
    pub fn get_runtime_variables(&self) -> Result<Option<Variables>> {
        #[derive(Deserialize)]
        struct RunningInstance {
            #[serde(default)]
            variables: Variables,
        }
        let query = [("id", self.id.0.as_str()), ("includeProcessVariables", "true")];
        let mut running: Vec<RunningInstance> =
            self.list_rows("runtime/process-instances", &query)?;
        Ok(running.pop().map(|instance| instance.variables))
    }

    /// Fetches the instance's open and ended tasks from the history, oldest first.
    pub fn list_tasks(&self) -> Result<Vec<Task>> {
        let query = [("includeTaskLocalVariables", "true")];
        let mut tasks: Vec<Task> = self.list_rows("history/historic-task-instances", &query)?;
        tasks.sort_by_key(|task| task.start_time);
        Ok(tasks)
    }

    /// Fetches the open tasks that are assigned to `user` or that `user` may claim.
    pub fn list_open_tasks(&self, user: &str) -> Result<Vec<OpenTask>> {
        self.list_rows("runtime/tasks", &[("candidateOrAssigned", user)])
    }

    /// Returns the assignee of each of `tasks`, or the candidates of an unassigned one, sorted.
    pub fn list_reviewers(&self, tasks: &[&Task]) -> Result<Vec<String>> {
        #[derive(Deserialize)]
        #[serde(rename_all = "camelCase")]
        struct IdentityLink {
            r#type: String,
            user_id: Option<String>,
            group_id: Option<String>,
        }
        let mut reviewers = BTreeSet::new();
        for task in tasks {
            if let Some(assignee) = &task.assignee {
                reviewers.insert(assignee.clone());
                continue;
            }
            let id = encode::segment(&task.id)?;
            let path = format!("history/historic-task-instances/{id}/identitylinks");
            let links: Vec<IdentityLink> =
                self.send_expecting_ok(Request::get(self.settings.build_url(&path)))?.json()?;
            for link in links.into_iter().filter(|link| link.r#type == "candidate") {
                reviewers.extend(link.user_id.or(link.group_id.map(|id| format!("group:{id}"))));
            }
        }
        Ok(reviewers.into_iter().collect())
    }

    /// Builds the refusal for an instance that is not in the history.
    pub fn build_missing_error(&self) -> Error {
        Error::refused(format!(
            "the history has no process instance {}; check `request_id`, and that the engine's \
             history level is `audit` or `full`",
            self.id.0
        ))
    }

    /// Fetches this instance's rows at `path` that match `query`. Fails on an incomplete page.
    fn list_rows<T: DeserializeOwned>(&self, path: &str, query: &[(&str, &str)]) -> Result<Vec<T>> {
        #[derive(Deserialize)]
        struct Page<T> {
            data: Vec<T>,
            total: usize,
        }
        let request = Request::get(self.settings.build_url(path))
            .query("processInstanceId", &self.id.0)
            .query("size", &MAX_ROWS.to_string());
        let request = query.iter().fold(request, |request, (key, value)| request.query(key, value));
        let page: Page<T> = self.send_expecting_ok(request)?.json()?;
        match page.total {
            total if total > MAX_ROWS => {
                Err(Error::refused(format!("{path} has more than {MAX_ROWS} rows")))
            }
            total if total > page.data.len() => Err(Error::retry(format!(
                "{path} returned only {} of its {total} rows",
                page.data.len()
            ))),
            _ => Ok(page.data),
        }
    }

    /// Sends `request`. Any status other than 200 is a retry error.
    fn send_expecting_ok(&self, request: Request) -> Result<Response> {
        let response = self.settings.send(self.call, request)?;
        match response.status {
            200 => Ok(response),
            _ => Err(Error::retry_after(response.summary(), response.retry_after())),
        }
    }
}
