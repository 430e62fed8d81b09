"""The node: transport, dispatch, authentication, directory, routing, mailboxes, log and storage."""
