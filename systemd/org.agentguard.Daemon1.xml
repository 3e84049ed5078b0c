<!DOCTYPE node PUBLIC "-//freedesktop//DTD D-BUS Object Introspection 1.0//EN"
  "http://www.freedesktop.org/standards/dbus/1.0/introspect.dtd">
<node name="/org/agentguard/Daemon1">
  <!-- On the session bus. Any string may quote a sandbox: show it as text, never as markup. -->
  <interface name="org.agentguard.Daemon1">
    <!-- The daemon's pid, version, active_tasks and data_dir, and the command that runs its agentguard. -->
    <method name="GetStatus">
      <arg name="status" type="a{sv}" direction="out"/>
    </method>
    <!-- The profile and the command of each agent that is on the caller's PATH. -->
    <method name="ListAgents">
      <arg name="options" type="a{sv}" direction="in"/>
      <arg name="agents" type="aa{sv}" direction="out"/>
    </method>
    <!-- A task has the keys of its JSON. One whose value would be null is left out. -->
    <method name="ListTasks">
      <arg name="tasks" type="aa{sv}" direction="out"/>
    </method>
    <method name="GetTask">
      <arg name="name" type="s" direction="in"/>
      <arg name="task" type="a{sv}" direction="out"/>
    </method>
    <!-- Returns once the command runs, on a terminal of its own that nobody is attached to. -->
    <method name="StartTask">
      <arg name="cwd" type="s" direction="in"/>
      <arg name="argv" type="as" direction="in"/>
      <arg name="options" type="a{sv}" direction="in"/>
      <arg name="name" type="s" direction="out"/>
    </method>
    <!-- With an empty argv, an agent goes on with its conversation. -->
    <method name="ResumeTask">
      <arg name="name" type="s" direction="in"/>
      <arg name="argv" type="as" direction="in"/>
      <arg name="options" type="a{sv}" direction="in"/>
    </method>
    <!-- Returns once the work is exported. -->
    <method name="StopTask">
      <arg name="name" type="s" direction="in"/>
    </method>
    <method name="SendPrompt">
      <arg name="name" type="s" direction="in"/>
      <arg name="text" type="s" direction="in"/>
      <arg name="options" type="a{sv}" direction="in"/>
      <arg name="delivery" type="s" direction="out"/>
    </method>
    <method name="ClearPrompts">
      <arg name="name" type="s" direction="in"/>
    </method>
    <method name="SetTitle">
      <arg name="name" type="s" direction="in"/>
      <arg name="text" type="s" direction="in"/>
    </method>
    <method name="WaitForTasks">
      <arg name="names" type="as" direction="in"/>
      <arg name="options" type="a{sv}" direction="in"/>
      <arg name="tasks" type="aa{sv}" direction="out"/>
      <arg name="timed_out" type="b" direction="out"/>
    </method>
    <method name="GetTranscript">
      <arg name="name" type="s" direction="in"/>
      <arg name="text" type="s" direction="out"/>
    </method>
    <!-- Without force, it refuses if work would be lost. -->
    <method name="RemoveTask">
      <arg name="name" type="s" direction="in"/>
      <arg name="force" type="b" direction="in"/>
    </method>
    <method name="CollectTasks">
      <arg name="dry_run" type="b" direction="in"/>
      <arg name="outcome" type="a{sv}" direction="out"/>
    </method>
    <!-- Begin with an empty cursor. If nothing is new, it waits for up to 10 seconds. -->
    <method name="ReadOutput">
      <arg name="name" type="s" direction="in"/>
      <arg name="cursor" type="s" direction="in"/>
      <arg name="data" type="ay" direction="out"/>
      <arg name="next" type="s" direction="out"/>
      <arg name="ended" type="b" direction="out"/>
    </method>
    <!-- ports is PORT or HOST_PORT:PORT. -->
    <method name="PublishPort">
      <arg name="name" type="s" direction="in"/>
      <arg name="ports" type="s" direction="in"/>
      <arg name="remove" type="b" direction="in"/>
      <arg name="task" type="a{sv}" direction="out"/>
    </method>
    <!-- Brings the user's newer commits into the task's refs. -->
    <method name="SyncTask">
      <arg name="name" type="s" direction="in"/>
      <arg name="options" type="a{sv}" direction="in"/>
      <arg name="outcome" type="a{sv}" direction="out"/>
    </method>
    <!-- All that the task has changed, held files too. It works while the task runs. -->
    <method name="GetDiff">
      <arg name="name" type="s" direction="in"/>
      <arg name="diff" type="s" direction="out"/>
    </method>
    <!-- The keys are stat, held, flagged and left. -->
    <method name="GetChanges">
      <arg name="name" type="s" direction="in"/>
      <arg name="changes" type="a{sv}" direction="out"/>
    </method>
    <!-- The diff with this many lines of context, and what is held, flagged and left at the same moment. -->
    <method name="GetReview">
      <arg name="name" type="s" direction="in"/>
      <arg name="context" type="u" direction="in"/>
      <arg name="diff" type="s" direction="out"/>
      <arg name="notes" type="a{sv}" direction="out"/>
    </method>
    <!-- Checks the branch out in a linked worktree. -->
    <method name="UpdateBranch">
      <arg name="name" type="s" direction="in"/>
      <arg name="task" type="a{sv}" direction="out"/>
    </method>
    <method name="OpenTask">
      <arg name="name" type="s" direction="in"/>
      <arg name="path" type="s" direction="out"/>
    </method>
    <!-- The token stands for exactly these changes. -->
    <method name="ShowRelease">
      <arg name="name" type="s" direction="in"/>
      <arg name="paths" type="as" direction="in"/>
      <arg name="diff" type="s" direction="out"/>
      <arg name="held" type="a{sv}" direction="out"/>
      <arg name="token" type="s" direction="out"/>
    </method>
    <!-- Lets through what ShowRelease has shown. -->
    <method name="Release">
      <arg name="name" type="s" direction="in"/>
      <arg name="token" type="s" direction="in"/>
      <arg name="task" type="a{sv}" direction="out"/>
    </method>
    <!-- how is merge, squash or apply. -->
    <method name="MergeTask">
      <arg name="name" type="s" direction="in"/>
      <arg name="how" type="s" direction="in"/>
      <arg name="options" type="a{sv}" direction="in"/>
      <arg name="outcome" type="a{sv}" direction="out"/>
    </method>
    <!-- Says where a merge would conflict, and changes nothing. -->
    <method name="PreviewMerge">
      <arg name="name" type="s" direction="in"/>
      <arg name="options" type="a{sv}" direction="in"/>
      <arg name="outcome" type="a{sv}" direction="out"/>
    </method>
    <!-- An empty argv is the policy's check. It returns when the check has ended. -->
    <method name="CheckTask">
      <arg name="name" type="s" direction="in"/>
      <arg name="argv" type="as" direction="in"/>
      <arg name="options" type="a{sv}" direction="in"/>
      <arg name="outcome" type="a{sv}" direction="out"/>
    </method>
    <method name="RebaseTask">
      <arg name="name" type="s" direction="in"/>
      <arg name="options" type="a{sv}" direction="in"/>
      <arg name="outcome" type="a{sv}" direction="out"/>
    </method>
    <method name="CompareTasks">
      <arg name="names" type="as" direction="in"/>
      <arg name="tasks" type="aa{sv}" direction="out"/>
    </method>
    <method name="ExamineProject">
      <arg name="cwd" type="s" direction="in"/>
      <arg name="options" type="a{sv}" direction="in"/>
      <arg name="report" type="a{sv}" direction="out"/>
    </method>
    <method name="ShowPullRequest">
      <arg name="name" type="s" direction="in"/>
      <arg name="options" type="a{sv}" direction="in"/>
      <arg name="proposal" type="a{sv}" direction="out"/>
    </method>
    <!-- token is that of the proposal, and the options are the same. -->
    <method name="OpenPullRequest">
      <arg name="name" type="s" direction="in"/>
      <arg name="token" type="s" direction="in"/>
      <arg name="options" type="a{sv}" direction="in"/>
      <arg name="outcome" type="a{sv}" direction="out"/>
    </method>
    <!-- Oldest first. problem is empty, or says why the last one is behind. -->
    <method name="ListCheckpoints">
      <arg name="name" type="s" direction="in"/>
      <arg name="checkpoints" type="aa{sv}" direction="out"/>
      <arg name="problem" type="s" direction="out"/>
    </method>
    <!-- If nothing has changed, it gives the current one, whose new is false. -->
    <method name="TakeCheckpoint">
      <arg name="name" type="s" direction="in"/>
      <arg name="label" type="s" direction="in"/>
      <arg name="checkpoint" type="a{sv}" direction="out"/>
    </method>
    <!-- The keys are to, saved and task. A rewind to saved undoes it. -->
    <method name="RewindTask">
      <arg name="name" type="s" direction="in"/>
      <arg name="number" type="u" direction="in"/>
      <arg name="outcome" type="a{sv}" direction="out"/>
    </method>
    <!-- The last 500 decisions of a running task's proxy. -->
    <method name="ListNetworkActivity">
      <arg name="name" type="s" direction="in"/>
      <arg name="activity" type="aa{sv}" direction="out"/>
    </method>
    <method name="ListApprovals">
      <arg name="approvals" type="aa{sv}" direction="out"/>
    </method>
    <!-- scope is one of the approval's scopes. -->
    <method name="Resolve">
      <arg name="id" type="s" direction="in"/>
      <arg name="allow" type="b" direction="in"/>
      <arg name="scope" type="s" direction="in"/>
    </method>
    <!-- A task is new, or its record has changed. -->
    <signal name="TaskChanged">
      <arg name="task" type="a{sv}"/>
    </signal>
    <signal name="TaskRemoved">
      <arg name="name" type="s"/>
    </signal>
    <signal name="ApprovalRequested">
      <arg name="approval" type="a{sv}"/>
    </signal>
    <!-- Something has begun or ceased to wait for it. -->
    <signal name="ApprovalChanged">
      <arg name="approval" type="a{sv}"/>
    </signal>
    <!-- It was answered, or is of no use any more. -->
    <signal name="ApprovalResolved">
      <arg name="id" type="s"/>
      <arg name="allowed" type="b"/>
    </signal>
    <signal name="NetworkActivity">
      <arg name="task" type="s"/>
      <arg name="activity" type="a{sv}"/>
    </signal>
    <!-- The keys are id, time, kind, subject, detail and count. -->
    <signal name="Alert">
      <arg name="task" type="s"/>
      <arg name="alert" type="a{sv}"/>
    </signal>
  </interface>
</node>
