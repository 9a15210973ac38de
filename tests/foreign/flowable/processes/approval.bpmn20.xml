<?xml version="1.0" encoding="UTF-8"?>
<!-- Each process takes `approvers`, a JSON array of user ids. The first two end at a rejection. -->
<definitions xmlns="http://www.omg.org/spec/BPMN/20100524/MODEL"
    xmlns:flowable="http://flowable.org/bpmn" targetNamespace="assent">

  <!-- Each approver is assigned a task in turn. -->
  <process id="approval">
    <startEvent id="approval-start"/>
    <sequenceFlow sourceRef="approval-start" targetRef="review"/>
    <userTask id="review" flowable:assignee="${approver.asText()}">
      <multiInstanceLoopCharacteristics isSequential="true"
          flowable:collection="approvers" flowable:elementVariable="approver">
        <completionCondition>${!approved}</completionCondition>
      </multiInstanceLoopCharacteristics>
    </userTask>
    <sequenceFlow sourceRef="review" targetRef="approval-end"/>
    <endEvent id="approval-end"/>
  </process>

  <!-- Each approver is the candidate for a task, all at once. -->
  <process id="countersign">
    <startEvent id="countersign-start"/>
    <sequenceFlow sourceRef="countersign-start" targetRef="sign"/>
    <userTask id="sign" flowable:candidateUsers="${approver.asText()}">
      <multiInstanceLoopCharacteristics isSequential="false"
          flowable:collection="approvers" flowable:elementVariable="approver">
        <completionCondition>${!approved}</completionCondition>
      </multiInstanceLoopCharacteristics>
    </userTask>
    <sequenceFlow sourceRef="sign" targetRef="countersign-end"/>
    <endEvent id="countersign-end"/>
  </process>

  <!-- Each approver is assigned a task in turn, and the engine keeps no history. -->
  <process id="unrecorded">
    <extensionElements>
      <flowable:historyLevel>none</flowable:historyLevel>
    </extensionElements>
    <startEvent id="unrecorded-start"/>
    <sequenceFlow sourceRef="unrecorded-start" targetRef="check"/>
    <userTask id="check" flowable:assignee="${approver.asText()}">
      <multiInstanceLoopCharacteristics isSequential="true"
          flowable:collection="approvers" flowable:elementVariable="approver"/>
    </userTask>
    <sequenceFlow sourceRef="check" targetRef="unrecorded-end"/>
    <endEvent id="unrecorded-end"/>
  </process>
</definitions>
