#!lua flags=allow-oom
-- Records an app's format and partition count in the app's own slot, where every replica looks.
-- Owner:   an app
-- Replies: {ok}

call.record_layout()
return { 'ok' }
