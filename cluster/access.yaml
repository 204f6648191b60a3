AWSTemplateFormatVersion: "2010-09-09"
Description: >-
  Who may reach a neurofold cluster, and what its head may do. Ray's own defaults open SSH to
  the world and give the head full access to EC2 and S3.

Parameters:
  SshFrom:
    Type: String
    Description: Your own public address, such as 203.0.113.7/32, or your institution's range.
    AllowedPattern: '(\d{1,3}\.){3}\d{1,3}/(1[6-9]|2\d|3[0-2])'
    ConstraintDescription: must be an address range of /16 or narrower, such as 203.0.113.7/32

Resources:
  Nodes:
    Type: AWS::EC2::SecurityGroup
    Properties:
      GroupDescription: neurofold nodes
      SecurityGroupIngress:
        - {IpProtocol: tcp, FromPort: 22, ToPort: 22, CidrIp: {Ref: SshFrom}}

  BetweenNodes:
    Type: AWS::EC2::SecurityGroupIngress
    Properties:
      GroupId: {"Fn::GetAtt": [Nodes, GroupId]}
      SourceSecurityGroupId: {"Fn::GetAtt": [Nodes, GroupId]}
      IpProtocol: "-1"

  HeadRole:
    Type: AWS::IAM::Role
    Properties:
      AssumeRolePolicyDocument:
        Version: "2012-10-17"
        Statement:
          - {Effect: Allow, Action: "sts:AssumeRole", Principal: {Service: ec2.amazonaws.com}}
      Policies:
        - PolicyName: start-and-end-workers
          PolicyDocument:
            Version: "2012-10-17"
            Statement:
              - Effect: Allow
                Action: ["ec2:DescribeInstances", "ec2:DescribeInstanceTypes", "ec2:RunInstances"]
                Resource: "*"
              - Effect: Allow
                Action: ["ec2:CreateTags"]
                Resource: "*"
                Condition: {StringEquals: {"ec2:CreateAction": RunInstances}}
              - Effect: Allow
                Action: ["ec2:CreateTags", "ec2:TerminateInstances"]
                Resource: "*"
                Condition: {StringLike: {"ec2:ResourceTag/ray-cluster-name": "neurofold*"}}
              - Effect: Allow  # to look up the current Ubuntu image
                Action: ["ssm:GetParameters"]
                Resource: "arn:aws:ssm:*::parameter/aws/service/canonical/*"
              - Effect: Allow  # an account's first spot request needs this
                Action: ["iam:CreateServiceLinkedRole"]
                Resource: "*"
                Condition: {StringEquals: {"iam:AWSServiceName": spot.amazonaws.com}}

  HeadProfile:
    Type: AWS::IAM::InstanceProfile
    Properties:
      InstanceProfileName: neurofold-head
      Roles: [{Ref: HeadRole}]

Outputs:
  SecurityGroupId:
    Description: Put this into cluster.yaml.
    Value: {"Fn::GetAtt": [Nodes, GroupId]}
