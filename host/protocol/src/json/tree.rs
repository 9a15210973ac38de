//! Reads and replaces the values at JSON Pointers.

use std::collections::{BTreeMap, HashSet};

use serde_json::value::RawValue;

use super::{container::Container, output::Output};

/// A JSON value whose arrays and objects are indexed lazily, when a pointer first enters them.
pub struct Tree<'a> {
    text: &'a str,
    node: Option<Box<Node<'a>>>,
}

/// An array or object that a pointer has entered.
struct Node<'a> {
    container: Container<'a>,
    /// The values that pointers have visited, by index. Parsers differ on which duplicate of a key
    /// counts, so a repeated key has the index of its first member and the value of its last.
    visited: BTreeMap<usize, Tree<'a>>,
    /// The values that [`Tree::set`] has appended. In an array their keys are unused.
    appended: Vec<(String, Tree<'a>)>,
}

impl<'a> From<&'a RawValue> for Tree<'a> {
    fn from(value: &'a RawValue) -> Self {
        Self::new(value.get())
    }
}

impl<'a> Tree<'a> {
    fn new(text: &'a str) -> Self {
        Self { text, node: None }
    }

    /// Returns this value's index, building it on first use. `None` for a scalar.
    fn get_node(&mut self) -> Option<&mut Node<'a>> {
        if self.node.is_none() {
            let container = Container::parse(self.text)?;
            self.node =
                Some(Box::new(Node { container, visited: BTreeMap::new(), appended: Vec::new() }));
        }
        self.node.as_deref_mut()
    }

    /// The text at `path`, or `None` if it is missing. Valid only before any [`Self::set`].
    pub fn get(&mut self, path: &[String]) -> Option<&'a str> {
        let found = path.iter().try_fold(self, |tree, token| {
            let node = tree.get_node()?;
            node.find_child(token).map(|indexes| node.visit_child(indexes))
        });
        Some(found?.text)
    }

    /// Sets the JSON text `value` at `path`. Missing parent objects are created, and `-` appends to
    /// an array. `None` if `path` enters a scalar or names a missing array item.
    pub(crate) fn set(&mut self, path: &[String], value: &'a str) -> Option<()> {
        let target = path.iter().try_fold(self, |tree, token| {
            let node = tree.get_node()?;
            match node.find_child(token) {
                Some(indexes) => Some(node.visit_child(indexes)),
                None if node.container.keys.is_some() || token == "-" => {
                    Some(&mut node.appended.push_mut((token.clone(), Self::new("{}"))).1)
                }
                None => None,
            }
        });
        *target? = Self::new(value);
        Some(())
    }

    /// Serializes the tree. The error is the length of the result, if that exceeds `max_length`.
    pub(super) fn to_text(&self, max_length: usize) -> Result<String, usize> {
        let mut output = Output::new(self.text.len(), max_length);
        self.write_to(&mut output);
        output.into_text()
    }

    /// Appends the tree to `output`. Values that no pointer entered are copied verbatim.
    fn write_to(&self, output: &mut Output) {
        let Some(Node { container, visited, appended }) = self.node.as_deref() else {
            return output.push_text(self.text);
        };
        let get_key = |index| container.keys.as_ref().map(|keys| keys.get_key(index));
        let visited_keys: HashSet<_> = visited.keys().filter_map(|index| get_key(*index)).collect();
        let is_kept = |index: &usize| {
            visited.contains_key(index)
                || !get_key(*index).is_some_and(|key| visited_keys.contains(key))
        };
        let is_object = container.keys.is_some();
        let original = (0..container.count_values()).filter(is_kept).map(|index| {
            (get_key(index), visited.get(&index).ok_or_else(|| container.get_value(index)))
        });
        let appended = appended.iter().map(|(key, tree)| (is_object.then_some(&**key), Ok(tree)));
        output.push_container(is_object, original.chain(appended), |output, value| match value {
            Ok(tree) => tree.write_to(output),
            Err(text) => output.push_text(text),
        });
    }
}

impl<'a> Node<'a> {
    /// The indexes of the first and the last child that `token` names, or `None` if there is none.
    /// The indexes of `appended` follow the container's.
    fn find_child(&self, token: &str) -> Option<(usize, usize)> {
        let count = self.container.count_values();
        let index = match &self.container.keys {
            Some(keys) => match keys.find_members(token) {
                Some(indexes) => return Some(indexes),
                None => count + self.appended.iter().position(|(key, _)| key == token)?,
            },
            None => token.parse().ok().filter(|index: &usize| index.to_string() == token)?,
        };
        (index < count + self.appended.len()).then_some((index, index))
    }

    /// Returns the child for a pair of indexes from [`Self::find_child`], adding it to `visited`.
    fn visit_child(&mut self, (first, last): (usize, usize)) -> &mut Tree<'a> {
        let Self { container, visited, appended } = self;
        match first.checked_sub(container.count_values()) {
            Some(index) => &mut appended[index].1,
            None => visited.entry(first).or_insert_with(|| Tree::new(container.get_value(last))),
        }
    }
}
