"""Getting messages to their recipients: addresses, the short cut, mailboxes, jobs and dead letters."""
