//! Recognizes HTML pages, SOAP faults and XML error documents.

use roxmltree::{Document, Node, ParsingOptions};

use super::fields::{self, Content, Field, Role};

/// How much of a body is searched for the tags of an HTML page.
const HTML_PREFIX_BYTES: usize = 2048;

/// Describes the failure that the XML or HTML `body` reports, if any. `is_declared_html` is true
/// if its `Content-Type` is `text/html`.
pub(super) fn find_failure(body: &str, is_declared_html: bool) -> Option<String> {
    let options = ParsingOptions { allow_dtd: true, ..ParsingOptions::default() };
    let document = Document::parse_with_options(body, options).ok();
    let root = document.as_ref().map(Document::root_element);
    // An XML reply may quote HTML, so its root element decides unless it is declared HTML.
    let is_page = match root {
        Some(root) if has_name(root, "html") => true,
        Some(_) if !is_declared_html => false,
        _ => has_page_tag(body),
    };
    if is_page {
        return Some("the reply is an HTML page, such as a sign-on or error page".to_owned());
    }
    let Some(root) = root else {
        return body.starts_with("<?xml").then(|| "the reply is truncated or invalid XML".into());
    };
    let soap_body = root.children().find(|child| has_name(*child, "body"));
    let payload = match soap_body.filter(|_| has_name(root, "envelope")) {
        Some(soap_body) if soap_body.children().any(|child| has_name(child, "fault")) => {
            return Some("the reply is a SOAP fault".to_owned());
        }
        Some(soap_body) => soap_body.first_element_child()?,
        None => root,
    };
    let children: Vec<_> = payload.children().filter(Node::is_element).map(read_field).collect();
    fields::find_failure(&[read_field(payload)]).or_else(|| fields::find_failure(&children))
}

/// Whether the first `HTML_PREFIX_BYTES` of `body` contain a tag that is typical of an HTML page.
fn has_page_tag(body: &str) -> bool {
    let prefix = body[..body.floor_char_boundary(HTML_PREFIX_BYTES)].to_ascii_lowercase();
    let tags = ["<!doctype html", "<html", "<head>", "<meta ", "<script", "<form ", "<form>"];
    tags.iter().any(|tag| prefix.contains(tag))
}

/// Whether the local name of `node` is `name`, ignoring case.
fn has_name(node: Node, name: &str) -> bool {
    node.tag_name().name().eq_ignore_ascii_case(name)
}

/// Converts `element` to a field, classifying its name and content.
fn read_field<'a>(element: Node<'a, '_>) -> Field<'a> {
    let name = element.tag_name().name();
    let has_attributes = element.attributes().any(|attribute| attribute.name() != "nil");
    let content = match element.text().unwrap_or_default().trim() {
        _ if element.first_element_child().is_some() => Content::Nested,
        "" if has_attributes => Content::Nested,
        "" => Content::Empty,
        text => Content::Scalar(text.into()),
    };
    Field { name, role: Role::from_name(name), content }
}
